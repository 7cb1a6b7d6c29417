apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustercleanuppolicies.kyverno.io
spec:
  group: kyverno.io
  scope: Cluster
  names:
    kind: ClusterCleanupPolicy
    plural: clustercleanuppolicies
    singular: clustercleanuppolicy
    shortNames: [ccleanpol]
    categories: [kyverno]
  versions:
    # Kyverno stores this version too, so either definition can replace the other.
    - name: v2
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns: &columns
        - {name: Schedule, type: string, jsonPath: .spec.schedule}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Last run, type: date, jsonPath: .status.lastExecutionTime}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Executed")].message'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema: &schema
        openAPIV3Schema:
          description: Deletes the objects that it selects, on a schedule.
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
