apiVersion: apps/v1
kind: Deployment
metadata: {name: kubegate, namespace: kubegate}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: kubegate}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kubegate}
    spec:
      serviceAccountName: kubegate
      enableServiceLinks: false
      # Covers the preStop pause, --shutdown-grace and the webhook's drain.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {kubernetes.io/os: linux}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: kubegate}
      containers:
        - name: kubegate
          image: kubegate:0.1.0
          args:
            - serve
            - --namespace=kubegate
            - --listen=:8443
            - --admin-listen=:8080
            - --webhook-listen=:10250
            - --webhook-service=kubegate-webhook:10250
            - --hold-first-start
            - --install-crds
            - --backstop
          ports:
            - {name: https, containerPort: 8443}
            - {name: webhook, containerPort: 10250}
            - {name: admin, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          lifecycle:
            # Services go on sending connections for a moment after a Pod is told to stop.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: kubegate, namespace: kubegate}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: kubegate}
