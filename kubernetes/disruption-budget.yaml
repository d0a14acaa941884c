apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pdscore
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: service}
