"""x"""


class Forecast: ...


class ForecastReport: ...
