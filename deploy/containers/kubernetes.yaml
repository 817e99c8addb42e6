# Two copies of the server, on a Valkey or Redis that you already run. Set the image and --store, and then:
#   kubectl create secret generic ratelimitly --from-file=api.key --from-file=store-password
#   kubectl apply -f kubernetes.yaml

# It is headless, so that its name has the address of each copy, and a gateway asks them all.
apiVersion: v1
kind: Service
metadata:
  name: ratelimitly
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: ratelimitly }
  ports:
    - { name: decisions, port: 7080, protocol: UDP }
    - { name: metrics, port: 7081 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ratelimitly
spec:
  replicas: 2
  # Longer than the name's TTL, so that gateways know a new copy before the next old one goes.
  minReadySeconds: 35
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: ratelimitly }
  template:
    metadata:
      labels: { app.kubernetes.io/name: ratelimitly }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The same for a drain, which waits only for readiness: an old copy serves on for that long.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: ratelimitly }
      securityContext: { runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: server
          image: ratelimitly-server
          args: ["serve", "--listen", "0.0.0.0:7080", "--metrics", "0.0.0.0:7081", "--store", "redis://valkey:6379",
                 "--key-file", "/secrets/api.key", "--store-password-file", "/secrets/store-password"]
          ports:
            - { name: decisions, containerPort: 7080, protocol: UDP }
            - { name: metrics, containerPort: 7081 }
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
          # Not /healthz: a restart does not bring a store back.
          livenessProbe:
            httpGet: { path: /metrics, port: metrics }
          lifecycle:
            preStop:
              sleep: { seconds: 35 }
          resources:
            requests: { cpu: 250m, memory: 64Mi }
            limits: { memory: 128Mi }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: secrets, mountPath: /secrets, readOnly: true }
      volumes:
        - name: secrets
          secret: { secretName: ratelimitly, defaultMode: 0440 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ratelimitly
spec:
  minAvailable: 1
  # Or a store that is away would hold up every drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: ratelimitly }
