# A whole installation. The CRDs are not listed, since applying them would replace Kyverno's and
# deleting them would delete every policy: kubegate creates the missing ones when it starts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - keep-policies.yaml
  - kubegate
