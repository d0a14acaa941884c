# A base for an overlay of your own, which names the image, the store and the secrets.
# See docs/reference/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - monitor.yaml
  - secrets.yaml
configMapGenerator:
  - name: pdscore
    literals:
      - PDSCORE_STORE=s3://your-bucket/models
labels:
  - pairs: {app.kubernetes.io/name: pdscore}
    includeSelectors: true
