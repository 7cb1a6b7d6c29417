# Judges everything and changes nothing.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: kubegate}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --observe}
  - target: {labelSelector: app.kubernetes.io/component=background}
    patch: |
      {$patch: delete, apiVersion: rbac.authorization.k8s.io/v1, kind: Any, metadata: {name: any}}
