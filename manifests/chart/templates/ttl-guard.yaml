{{- /* ../../kubegate/ttl-guard.yaml gives the reason. */ -}}
{{- if not .Values.observe }}
{{- $name := include "kubegate.clusterName" . }}
{{- $labels := include "kubegate.labels" . | fromYaml | merge (dict "app.kubernetes.io/component" "background") | toJson }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-ttl-guard
  labels: {{ $labels }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector:
      matchExpressions: [{key: cleanup.kyverno.io/ttl, operator: Exists}]
    resourceRules:
      - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"], operations: [UPDATE], scope: "*"}
  variables:
    - name: terms
      expression: >-
        [object, oldObject].map(it, [
        it.metadata.?labels[?'cleanup.kyverno.io/ttl'].orValue(''),
        it.metadata.?annotations[?'cleanup.kyverno.io/propagation-policy'].orValue('')])
  validations:
    - expression: >-
        variables.terms[0][0] == '' || variables.terms[0] == variables.terms[1]
        || authorizer.group(request.resource.group).resource(request.resource.resource)
        .namespace(request.?namespace.orValue('')).name(request.name).check('delete').allowed()
      message: >-
        the label cleanup.kyverno.io/ttl deletes this object, so only those who may delete it
        can set or change that label, or its propagation policy
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-ttl-guard
  labels: {{ $labels }}
spec:
  policyName: {{ $name }}-ttl-guard
  validationActions: [Deny]
{{- end }}
