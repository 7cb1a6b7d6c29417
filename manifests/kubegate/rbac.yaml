# What src/cli/doctor/rights.rs checks for. Change the two together, and the chart's copy.
apiVersion: v1
kind: ServiceAccount
metadata: {name: kubegate, namespace: kubegate}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubegate
  annotations:
    # The webhook and the backstop name this role as their owner, and so are deleted with it.
    kubegate.io/owns-registrations: "true"
rules:
  # Find that owner.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [kubegate]
    verbs: [get]
  # Load policies and exceptions, and say in a policy's status whether it works. That includes
  # the kinds that kubegate cannot run, which it reports as not Ready.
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
  # Keep global context, and say whether each entry is loaded.
  - apiGroups: [kyverno.io]
    resources: [globalcontextentries]
    verbs: [get, list, watch]
  - apiGroups: [kyverno.io]
    resources: [globalcontextentries/status]
    verbs: [patch]
  # Know each resource's kind, and whether an aggregated server has it.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, list, watch]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [get, list, watch]
  # Create the CRDs that are missing. RBAC cannot limit a create by name, but none can be changed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [create]
  # Match namespace selectors, and load configMap context.
  - apiGroups: [""]
    resources: [namespaces, configmaps]
    verbs: [get, list, watch]
  # Match a caller's roles and clusterRoles.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings, clusterrolebindings]
    verbs: [list, watch]
  # Check a caller's rights before any policy speaks.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # Tell people of decisions.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [wgpolicyk8s.io]
    resources: [policyreports, clusterpolicyreports]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [openreports.io]
    resources: [reports, clusterreports]
    verbs: [get, list, watch, create, update, delete]
  # Put a denied Namespace's Event on the anchor that asked for it.
  - apiGroups: [hnc.x-k8s.io]
    resources: [subnamespaceanchors]
    verbs: [get]
  # Relay the backstop's denials: those that controllers quote, and those that an anchor will meet.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  - apiGroups: [hnc.x-k8s.io]
    resources: [subnamespaceanchors]
    verbs: [list, watch]
  # Register the webhook and its canary. RBAC cannot limit a create by name.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    verbs: [get, list, watch, create]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    resourceNames: [kubegate, kubegate-canary]
    verbs: [update, delete]
  # Install the backstop, whose names follow the policies', and remove it when it is turned off.
  - apiGroups: [admissionregistration.k8s.io]
    resources:
      - validatingadmissionpolicies
      - validatingadmissionpolicybindings
      - mutatingadmissionpolicies
      - mutatingadmissionpolicybindings
    verbs: [get, list, watch, create, update, delete]
  # Know that nothing else mutates a write, so that it needs no preview.
  # Scan, follow triggers, and read the stored object that an update or delete replaces. These are
  # the built-in kinds that the role `view` leaves out, except Secrets.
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: kubegate}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kubegate}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: kubegate}]
---
# The same reads for workloads, and for each custom resource whose maker adds it to `view`. The lists of
# verified images also follow what workloads and their ControllerRevisions name.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "kubegate:view"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: kubegate}]
---
# Bound to nobody. Bind it where image rules are to use the imagePullSecrets of Pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "kubegate:pull-secrets"}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: kubegate, namespace: kubegate}
rules:
  # Elect a leader. The canary is a dry-run create of a Lease.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [kubegate-leader]
    verbs: [get, update]
  # Publish the CA, and leave word for other replicas and for `kubegate doctor`.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, patch]
  # Share the generated certificate.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kubegate-tls]
    verbs: [update]
  # Read it, and the public keys and pull Secrets that image rules name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: kubegate, namespace: kubegate}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kubegate}
subjects: [{kind: ServiceAccount, name: kubegate, namespace: kubegate}]
