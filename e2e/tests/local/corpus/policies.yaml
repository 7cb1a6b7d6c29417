# The corpus of the differential test, where KUBEGATE_CORPUS names no other.
apiVersion: kyverno.io/v1
kind: ClusterPolicy
metadata: {name: defaults}
spec:
  validationFailureAction: Enforce
  rules:
    - name: no-always
      match: {any: [{resources: {kinds: [Deployment]}}]}
      validate:
        pattern: {spec: {template: {spec: {containers: [{imagePullPolicy: "!Always"}]}}}}
    - name: cluster-ip
      match: {any: [{resources: {kinds: [Service]}}]}
      validate:
        pattern: {spec: {type: ClusterIP}}
    - name: team
      match: {any: [{resources: {kinds: [ConfigMap]}}]}
      mutate:
        patchStrategicMerge: {metadata: {labels: {+(team): web}}}
