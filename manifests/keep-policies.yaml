# `kubectl delete -k manifests` deletes the namespace kubegate. These have the API server refuse that
# while the namespace holds a policy or an exception. There is one pair for each kind.
apiVersion: v1
kind: List
items:
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: keep-kubegate-policies}
    spec:
      paramKind: {apiVersion: kyverno.io/v1, kind: Policy}
      # A kind that the cluster lacks has nothing to lose.
      failurePolicy: Ignore
      # The defaults are spelt out, or a server-side apply would see a change in them.
      matchConstraints: &deletion
        matchPolicy: Equivalent
        namespaceSelector: {}
        objectSelector: {}
        resourceRules:
          - apiGroups: [""]
            apiVersions: [v1]
            resources: [namespaces]
            resourceNames: [kubegate]
            operations: [DELETE]
            scope: "*"
      validations: &refusal
        - expression: "false"
          messageExpression: >-
            'the namespace is kept, because it holds the ' + params.kind + ' ' + params.metadata.name
            + '. Move that elsewhere before you delete the namespace again'
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: keep-kubegate-policies}
    spec:
      policyName: keep-kubegate-policies
      paramRef: &any {namespace: kubegate, selector: {}, parameterNotFoundAction: Allow}
      validationActions: [Deny]
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: keep-kubegate-exceptions}
    spec:
      paramKind: {apiVersion: kyverno.io/v2, kind: PolicyException}
      failurePolicy: Ignore
      matchConstraints: *deletion
      validations: *refusal
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: keep-kubegate-exceptions}
    spec:
      policyName: keep-kubegate-exceptions
      paramRef: *any
      validationActions: [Deny]
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: keep-kubegate-cel-exceptions}
    spec:
      paramKind: {apiVersion: policies.kyverno.io/v1beta1, kind: PolicyException}
      failurePolicy: Ignore
      matchConstraints: *deletion
      validations: *refusal
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: keep-kubegate-cel-exceptions}
    spec:
      policyName: keep-kubegate-cel-exceptions
      paramRef: *any
      validationActions: [Deny]
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: keep-kubegate-cleanup-policies}
    spec:
      paramKind: {apiVersion: kyverno.io/v2, kind: CleanupPolicy}
      failurePolicy: Ignore
      matchConstraints: *deletion
      validations: *refusal
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: keep-kubegate-cleanup-policies}
    spec:
      policyName: keep-kubegate-cleanup-policies
      paramRef: *any
      validationActions: [Deny]
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: keep-kubegate-deleting-policies}
    spec:
      paramKind: {apiVersion: policies.kyverno.io/v1beta1, kind: NamespacedDeletingPolicy}
      failurePolicy: Ignore
      matchConstraints: *deletion
      validations: *refusal
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: keep-kubegate-deleting-policies}
    spec:
      policyName: keep-kubegate-deleting-policies
      paramRef: *any
      validationActions: [Deny]
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: keep-kubegate-validating-policies}
    spec:
      paramKind: {apiVersion: policies.kyverno.io/v1beta1, kind: NamespacedValidatingPolicy}
      failurePolicy: Ignore
      matchConstraints: *deletion
      validations: *refusal
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: keep-kubegate-validating-policies}
    spec:
      policyName: keep-kubegate-validating-policies
      paramRef: *any
      validationActions: [Deny]
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: keep-kubegate-mutating-policies}
    spec:
      paramKind: {apiVersion: policies.kyverno.io/v1beta1, kind: NamespacedMutatingPolicy}
      failurePolicy: Ignore
      matchConstraints: *deletion
      validations: *refusal
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: keep-kubegate-mutating-policies}
    spec:
      policyName: keep-kubegate-mutating-policies
      paramRef: *any
      validationActions: [Deny]
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: keep-kubegate-generating-policies}
    spec:
      paramKind: {apiVersion: policies.kyverno.io/v1beta1, kind: NamespacedGeneratingPolicy}
      failurePolicy: Ignore
      matchConstraints: *deletion
      validations: *refusal
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: keep-kubegate-generating-policies}
    spec:
      policyName: keep-kubegate-generating-policies
      paramRef: *any
      validationActions: [Deny]
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: keep-kubegate-image-policies}
    spec:
      paramKind: {apiVersion: policies.kyverno.io/v1beta1, kind: NamespacedImageValidatingPolicy}
      failurePolicy: Ignore
      matchConstraints: *deletion
      validations: *refusal
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: keep-kubegate-image-policies}
    spec:
      policyName: keep-kubegate-image-policies
      paramRef: *any
      validationActions: [Deny]
