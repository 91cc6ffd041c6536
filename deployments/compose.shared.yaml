# Laid over compose.yaml, this opens both servers to other machines, with a login. See docs/deployments.md.
x-address: &address ${LMKILN_LISTEN:?set LMKILN_LISTEN to the IP address on which the servers listen}
x-password: &password ${LMKILN_PASSWORD:?set LMKILN_PASSWORD to at least 12 characters}
x-login: &login admin:${LMKILN_PASSWORD}
x-mlflow-url: &mlflow-url http://${LMKILN_HOST:?set LMKILN_HOST to the name under which others reach this machine}:5000

services:
  prefect:
    environment:
      PREFECT_SERVER_API_AUTH_STRING: *login
    ports: !override [{host_ip: *address, published: "4200", target: 4200}]

  mlflow:
    command: [mlflow, server, --host, 0.0.0.0, --port, "5000", --workers, "1", --app-name, basic-auth,
              --backend-store-uri, "postgresql+psycopg2://lmkiln@postgres:5432/mlflow", --artifacts-destination, /artifacts]
    environment:
      MLFLOW_AUTH_ADMIN_USERNAME: admin
      MLFLOW_AUTH_ADMIN_PASSWORD: *password
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${POSTGRES_PASSWORD}:${LMKILN_PASSWORD}
      MLFLOW_SERVER_ALLOWED_HOSTS: "mlflow:5000,${LMKILN_HOST},${LMKILN_HOST}:*"
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: *mlflow-url  # or it refuses its own pages' searches
    ports: !override [{host_ip: *address, published: "5000", target: 5000}]

  worker:
    environment:
      PREFECT_API_AUTH_STRING: *login
      PREFECT_UI_URL: http://${LMKILN_HOST}:4200
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: *password
      LMKILN_MLFLOW_UI_URL: *mlflow-url
