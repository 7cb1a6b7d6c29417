apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: globalcontextentries.kyverno.io
spec:
  group: kyverno.io
  scope: Cluster
  names:
    kind: GlobalContextEntry
    plural: globalcontextentries
    singular: globalcontextentry
    shortNames: [gctxentry]
    categories: [kyverno]
  versions:
    - name: v2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns: &columns
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type == "Ready")].status'}
        - {name: Refreshed, type: date, jsonPath: .status.lastRefreshTime}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema: &schema
        openAPIV3Schema:
          description: Data that kubegate keeps in memory for policies to read.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              # Nothing is pruned, so a misspelt field reaches kubegate's checks and is named there.
              x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
    - name: v2beta1
      served: true
      storage: false
      subresources: {status: {}}
      additionalPrinterColumns: *columns
      schema: *schema
    - name: v2alpha1
      served: true
      storage: false
      subresources: {status: {}}
      additionalPrinterColumns: *columns
      schema: *schema
