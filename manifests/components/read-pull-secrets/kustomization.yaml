# Lets image rules use the imagePullSecrets of Pods. RBAC cannot tell those from other Secrets.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [binding.yaml]
