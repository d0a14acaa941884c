apiVersion: v1
kind: Service
metadata:
  name: pdscore
spec:
  selector: {app.kubernetes.io/component: service}
  ports:
    - {name: http, port: 8000, targetPort: http}
