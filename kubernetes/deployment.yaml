apiVersion: apps/v1
kind: Deployment
metadata:
  name: pdscore
spec:
  replicas: 2
  strategy:
    # A new pod cannot start while the store or the database is down, so no old one goes first.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/component: service}
  template:
    metadata:
      labels: {app.kubernetes.io/component: service}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # 5 s for the load balancer to notice, and up to 30 s for requests in flight.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: service}
      containers:
        - name: pdscore
          image: pdscore-serving
          args: [serve]
          env:
            - {name: PDSCORE_HOST, value: 0.0.0.0}
            - {name: PDSCORE_API_KEYS_FILE, value: /etc/pdscore/api-keys}
          envFrom:
            - configMapRef: {name: pdscore}
            - secretRef: {name: pdscore}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150  # The first start after an upgrade may migrate the ledger.
          # Not /readyz, which fails on every pod at once when the database is down,
          # although /v1/score still works.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # With no subPath, so that a change to the Secret reaches the running pod.
            - {name: api-keys, mountPath: /etc/pdscore, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: api-keys
          secret: {secretName: pdscore-api-keys}
        - name: tmp
          emptyDir: {}
