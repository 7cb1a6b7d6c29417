{{- if and .Values.tls.secretName .Values.tls.names }}
{{- fail "tls.names is for the generated certificate: put the names in the one in tls.secretName" }}
{{- end }}
{{- $volumes := .Values.extraVolumes | default list }}
{{- $mounts := .Values.extraVolumeMounts | default list }}
{{- with .Values.tls.secretName }}
{{- $volumes = append $volumes (dict "name" "tls" "secret" (dict "secretName" .)) }}
{{- $mounts = append $mounts (dict "name" "tls" "mountPath" "/etc/kubegate/tls" "readOnly" true) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kubegate
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "kubegate.labels" . }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{ include "kubegate.labels" . }}
  template:
    metadata:
      labels: {{ include "kubegate.labels" . }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: kubegate
      enableServiceLinks: false
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ toJson . }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ include "kubegate.labels" . }}
      containers:
        - name: kubegate
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - serve
            - --namespace={{ .Release.Namespace }}
            - --listen=:8443
            - --admin-listen=:8080
            - --webhook-listen=:10250
            - --webhook-service=kubegate-webhook:10250
            - --hold-first-start
            {{- if include "kubegate.installsCRDs" . }}
            - --install-crds
            {{- end }}
            {{- if .Values.backstop }}
            - --backstop
            {{- else }}
            - --remove-backstop
            {{- end }}
            {{- if .Values.observe }}
            - --observe
            {{- end }}
            {{- if .Values.acceptUnrunnable }}
            - --accept-unrunnable
            {{- end }}
            {{- range .Values.approveBackground }}
            - {{ printf "--approve-background=%s" . | quote }}
            {{- end }}
            {{- with .Values.policySelector }}
            - {{ printf "--policy-selector=%s" . | quote }}
            {{- end }}
            {{- with .Values.exceptionNamespace }}
            - {{ printf "--exception-namespace=%s" . | quote }}
            {{- end }}
            {{- if .Values.clientCertificates }}
            - --client-ca-from-cluster
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --tls-cert=/etc/kubegate/tls/tls.crt
            - --tls-key=/etc/kubegate/tls/tls.key
            - --tls-ca=/etc/kubegate/tls/ca.crt
            {{- end }}
            {{- range .Values.tls.names }}
            - {{ printf "--tls-name=%s" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.extraEnv }}
          env: {{ toJson . }}
          {{- end }}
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
            preStop:
              sleep: {seconds: 5}
          {{- with .Values.resources }}
          resources: {{ toJson . }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          {{- with $mounts }}
          volumeMounts: {{ toJson . }}
          {{- end }}
      {{- with $volumes }}
      volumes: {{ toJson . }}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: kubegate
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "kubegate.labels" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "kubegate.labels" . }}
