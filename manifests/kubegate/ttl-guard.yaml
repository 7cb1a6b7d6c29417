# kubegate deletes an object whose TTL label has run out. These keep the right to edit an object from
# becoming the right to delete it. The API server enforces them itself, whoever writes.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kubegate-ttl-guard
  labels: {app.kubernetes.io/component: background}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    # Nothing is evaluated for an object without the label.
    objectSelector:
      matchExpressions: [{key: cleanup.kyverno.io/ttl, operator: Exists}]
    resourceRules:
      # A write of the status can change the labels too.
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
  name: kubegate-ttl-guard
  labels: {app.kubernetes.io/component: background}
spec:
  policyName: kubegate-ttl-guard
  validationActions: [Deny]
