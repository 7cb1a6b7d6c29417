{{- /* ../../kubegate/rbac.yaml gives the reason for each right. */ -}}
{{- $name := include "kubegate.clusterName" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubegate
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "kubegate.labels" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{ include "kubegate.labels" . }}
  annotations:
    kubegate.io/owns-registrations: "true"
rules:
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [{{ $name }}]
    verbs: [get]
  - apiGroups: [kyverno.io]
    resources: [clusterpolicies, policies, clustercleanuppolicies, cleanuppolicies, policyexceptions]
    verbs: [get, list, watch]
  - apiGroups: [kyverno.io]
    resources: [clusterpolicies/status, policies/status, clustercleanuppolicies/status, cleanuppolicies/status]
    verbs: [patch]
  - apiGroups: [policies.kyverno.io]
    resources:
      - validatingpolicies
      - namespacedvalidatingpolicies
      - mutatingpolicies
      - namespacedmutatingpolicies
      - generatingpolicies
      - namespacedgeneratingpolicies
      - deletingpolicies
      - namespaceddeletingpolicies
      - imagevalidatingpolicies
      - namespacedimagevalidatingpolicies
      - policyexceptions
    verbs: [get, list, watch]
  - apiGroups: [policies.kyverno.io]
    resources:
      - validatingpolicies/status
      - namespacedvalidatingpolicies/status
      - mutatingpolicies/status
      - namespacedmutatingpolicies/status
      - generatingpolicies/status
      - namespacedgeneratingpolicies/status
      - deletingpolicies/status
      - namespaceddeletingpolicies/status
      - imagevalidatingpolicies/status
      - namespacedimagevalidatingpolicies/status
    verbs: [patch]
  - apiGroups: [kyverno.io]
    resources: [globalcontextentries]
    verbs: [get, list, watch]
  - apiGroups: [kyverno.io]
    resources: [globalcontextentries/status]
    verbs: [patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, list, watch]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [get, list, watch]
  {{- if include "kubegate.installsCRDs" . }}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [create]
  {{- end }}
  - apiGroups: [""]
    resources: [namespaces, configmaps]
    verbs: [get, list, watch]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings, clusterrolebindings]
    verbs: [list, watch]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [wgpolicyk8s.io]
    resources: [policyreports, clusterpolicyreports]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [openreports.io]
    resources: [reports, clusterreports]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [hnc.x-k8s.io]
    resources: [subnamespaceanchors]
    verbs: [get]
  {{- if .Values.backstop }}
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  - apiGroups: [hnc.x-k8s.io]
    resources: [subnamespaceanchors]
    verbs: [list, watch]
  {{- end }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    verbs: [get, list, watch, create]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    resourceNames: [{{ $name }}, {{ $name }}-canary]
    verbs: [update, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources:
      - validatingadmissionpolicies
      - validatingadmissionpolicybindings
      - mutatingadmissionpolicies
      - mutatingadmissionpolicybindings
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [nodes, persistentvolumes, podtemplates]
    verbs: [get, list, watch]
  - apiGroups:
      - certificates.k8s.io
      - coordination.k8s.io
      - flowcontrol.apiserver.k8s.io
      - networking.k8s.io
      - node.k8s.io
      - rbac.authorization.k8s.io
      - resource.k8s.io
      - scheduling.k8s.io
      - storage.k8s.io
    resources: ["*"]
    verbs: [get, list, watch]
  {{- if .Values.clientCertificates }}
  - apiGroups: [""]
    resources: [users, groups, serviceaccounts]
    verbs: [impersonate]
  - apiGroups: [authentication.k8s.io]
    resources: ["*"]
    verbs: [impersonate]
  {{- end }}
  {{- with .Values.extraRules }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{ include "kubegate.labels" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }} }
subjects:
  - kind: ServiceAccount
    name: kubegate
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}:view
  labels: {{ include "kubegate.labels" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
subjects:
  - kind: ServiceAccount
    name: kubegate
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}:pull-secrets
  labels: {{ include "kubegate.labels" . }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
{{- if .Values.readPullSecrets }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}:pull-secrets
  labels: {{ include "kubegate.labels" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $name }}:pull-secrets"}
subjects:
  - kind: ServiceAccount
    name: kubegate
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubegate
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "kubegate.labels" . }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kubegate-leader]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, patch]
  {{- if not .Values.tls.secretName }}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kubegate-tls]
    verbs: [update]
  {{- end }}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubegate
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "kubegate.labels" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kubegate}
subjects:
  - kind: ServiceAccount
    name: kubegate
    namespace: {{ .Release.Namespace | quote }}
