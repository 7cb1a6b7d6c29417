# The Hierarchical Namespace Controller makes a Namespace for each SubnamespaceAnchor.
source:
  group: hnc.x-k8s.io
  resource: subnamespaceanchors
  name: "{{ product.metadata.name }}"
  namespace: '{{ product.metadata.annotations."hnc.x-k8s.io/subnamespace-of" }}'
product:
  resource: namespaces
  writer: system:serviceaccount:hnc-system:default
  object:
    apiVersion: v1
    kind: Namespace
    metadata:
      name: "{{ source.metadata.name }}"
      labels: >-
        {{ merge(object_from_lists(source.spec.labels[].key || `[]`, source.spec.labels[].value || `[]`),
        {"kubernetes.io/metadata.name": source.metadata.name}) }}
      annotations: >-
        {{ merge(object_from_lists(source.spec.annotations[].key || `[]`, source.spec.annotations[].value || `[]`),
        {"hnc.x-k8s.io/subnamespace-of": source.metadata.namespace}) }}
