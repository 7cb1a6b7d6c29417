# Closes the webhook's port to all but kube-system, where a control plane's tunnel ends. If your API
# server connects directly, add its addresses to /spec/ingress/0/from, or it cannot call the webhook.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - networkpolicy.yaml
