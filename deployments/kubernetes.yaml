# A worker that trains on spot GPU nodes. See docs/deployments.md. Replace IMAGE and the Prefect server's address, then:
#
#   kubectl apply --filename kubernetes.yaml
#   kubectl create secret generic lmkiln --namespace lmkiln --from-env-file credentials.env
#   lmkiln deploy recipe.yaml --workspace s3://BUCKET/workspace --pool spot --image IMAGE --now \
#     --job-variable namespace=lmkiln --job-variable secret=lmkiln \
#     --job-variable 'node_selector={karpenter.sh/capacity-type: spot}' \
#     --job-variable 'tolerations=[{key: nvidia.com/gpu, operator: Exists}]'
#
# The label of spot nodes differs: `eks.amazonaws.com/capacityType: SPOT` in EKS's node groups, and
# `cloud.google.com/gke-spot: "true"` on GKE. The worker itself belongs on a node that stays.
apiVersion: v1
kind: Namespace
metadata: {name: lmkiln}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: lmkiln-worker, namespace: lmkiln}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: lmkiln-worker, namespace: lmkiln}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete, get, list, patch, watch]}
  - {apiGroups: [""], resources: [pods, pods/log, events], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete, patch]}  # for Prefect's own key, if it has one
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: lmkiln-worker, namespace: lmkiln}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lmkiln-worker}
subjects: [{kind: ServiceAccount, name: lmkiln-worker, namespace: lmkiln}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: lmkiln-worker, namespace: lmkiln}
spec:
  selector: {matchLabels: {app: lmkiln-worker}}
  template:
    metadata: {labels: {app: lmkiln-worker}}
    spec:
      serviceAccountName: lmkiln-worker
      containers:
        - name: worker
          image: IMAGE
          command: [lmkiln, worker, --pool, spot]
          env:
            - {name: PREFECT_API_URL, value: "http://prefect.lmkiln:4200/api"}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES, value: lmkiln}
