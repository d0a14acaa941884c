# The job fails when monitoring raises an alarm, and its log has the findings.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: pdscore-monitor
spec:
  schedule: "0 5 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 3600
      template:
        metadata:
          labels: {app.kubernetes.io/component: monitor}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: monitor
              image: pdscore-serving
              args: [monitor, --json]
              envFrom:
                - configMapRef: {name: pdscore}
                - secretRef: {name: pdscore}
              resources:
                requests: {cpu: 500m, memory: 512Mi}
                limits: {memory: 2Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
