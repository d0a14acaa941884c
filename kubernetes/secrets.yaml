# Empty on purpose: your overlay fills them. The service does not start without a ledger, and
# refuses every caller until the key file has an entry. To scrape /metrics, add the line
# `prometheus:SECRET metrics`: a key that lists no scopes gets 403 there.
apiVersion: v1
kind: Secret
metadata:
  name: pdscore
data:
  PDSCORE_LEDGER: ""
---
apiVersion: v1
kind: Secret
metadata:
  name: pdscore-api-keys
data:
  api-keys: ""
