# Between them, these set every field that is honoured. They are compiled, and never run.
- apiVersion: kyverno.io/v1
  kind: ClusterPolicy
  metadata: {name: p}
  spec:
    admission: true
    background: false
    applyRules: All
    emitWarning: true
    failurePolicy: Fail
    validationFailureAction: Enforce
    validationFailureActionOverrides:
    - action: Audit
      namespaces: [a]
      namespaceSelector: {matchLabels: {a: b}, matchExpressions: [{key: a, operator: In, values: [b]}]}
    webhookTimeoutSeconds: 5
    webhookConfiguration: {failurePolicy: Fail, timeoutSeconds: 5, matchConditions: [{name: a, expression: 'true'}]}
    rules:
    - name: filters
      match:
        any:
        - resources: {kinds: [Service], names: [a], namespaces: [a], annotations: {a: b}, selector: {}, namespaceSelector: {}, operations: [CREATE]}
          subjects: [{kind: ServiceAccount, name: a, namespace: a}]
          roles: ['a:b']
          clusterRoles: [a]
      exclude: {resources: {name: a}, subjects: [{kind: User, name: a}], roles: ['a:b'], clusterRoles: [a]}
      context:
      - {name: a, variable: {value: {}, jmesPath: a, default: a}}
      - {name: b, configMap: {name: a, namespace: a}}
      - {name: e, globalReference: {name: a, jmesPath: a}}
      - {name: c, apiCall: {urlPath: /api/v1/pods, jmesPath: a, default: a}}
      - {name: d, apiCall: {method: POST, data: [{key: a, value: a}], service: {url: 'https://a', caBundle: a, headers: [{key: a, value: a}]}}}
      imageExtractors: {Service: [{path: /a, value: a, name: a, key: a, jmesPath: a}]}
      preconditions: {any: [{key: a, operator: Equals, value: a, message: a}], all: []}
      reportProperties: {a: b}
      validate: {message: a, failureAction: Audit, failureActionOverrides: [], allowExistingViolations: false, deny: {conditions: []}}
    - {name: pattern, match: {all: [{resources: {kinds: [Service]}}]}, validate: {pattern: {}}}
    - {name: any, match: {resources: {kinds: [Service]}}, validate: {anyPattern: []}}
    - {name: assert, match: {resources: {kinds: [Service]}}, validate: {assert: {object: {}}}}
    - name: pod-security
      match: {resources: {kinds: [Pod]}}
      validate:
        podSecurity:
          level: baseline
          version: latest
          exclude: [{controlName: Capabilities, images: [a], restrictedField: 'spec.containers[*].securityContext.capabilities.add', values: [a]}]
    - name: checks
      match: {resources: {kinds: [Service]}}
      validate:
        foreach:
        - {list: request.object, context: [], preconditions: [], elementScope: true, deny: {}}
        - {list: request.object, pattern: {}}
        - {list: request.object, anyPattern: []}
        - {list: request.object, foreach: [{list: element, deny: {}}]}
    - name: cel
      match: {resources: {kinds: [Service]}}
      celPreconditions: []
      validate:
        cel:
          variables: [{name: a, expression: 'true'}]
          expressions: [{expression: 'true', message: a, messageExpression: "'a'"}]
          auditAnnotations: [{key: a, valueExpression: "'a'"}]
          paramKind: {apiVersion: v1, kind: ConfigMap}
          paramRef: {name: a, namespace: a, parameterNotFoundAction: Deny}
    - name: selected-params
      match: {resources: {kinds: [Service]}}
      validate: {cel: {expressions: [{expression: 'true'}], paramKind: {apiVersion: v1, kind: ConfigMap}, paramRef: {selector: {}}}}
    - {name: merge, match: {resources: {kinds: [Service]}}, mutate: {patchStrategicMerge: {a: b}}}
    - {name: json, match: {resources: {kinds: [Service]}}, mutate: {patchesJson6902: '[]'}}
    - name: patches
      match: {resources: {kinds: [Service]}}
      mutate:
        foreach:
        - {list: request.object, context: [], preconditions: [], order: Ascending, patchStrategicMerge: {a: b}}
        - {list: request.object, foreach: [{list: element, patchesJson6902: '[]'}]}
- apiVersion: kyverno.io/v2
  kind: PolicyException
  metadata: {name: e}
  spec:
    background: true
    exceptions: [{policyName: p, ruleNames: [a]}]
    match: {any: [{resources: {kinds: [Pod]}}]}
    conditions: {all: []}
    podSecurity: [{controlName: Host Namespaces}]
- apiVersion: policies.kyverno.io/v1
  kind: ValidatingPolicy
  metadata: {name: p}
  spec:
    matchConstraints:
      resourceRules: &pods [{apiGroups: [''], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
      excludeResourceRules: [{apiGroups: [''], apiVersions: [v1], resources: [pods], operations: [CREATE], resourceNames: [a], scope: '*'}]
      namespaceSelector: {}
      objectSelector: {}
      matchPolicy: Equivalent
    matchConditions: []
    variables: []
    auditAnnotations: []
    failurePolicy: Fail
    evaluation: {mode: Kubernetes, admission: {enabled: true}, background: {enabled: true}}
    autogen: {podControllers: {controllers: []}}
    webhookConfiguration: {timeoutSeconds: 5}
    validations: [{expression: 'true'}]
    validationActions: [Deny]
- apiVersion: policies.kyverno.io/v1
  kind: MutatingPolicy
  metadata: {name: p}
  spec:
    matchConstraints: {resourceRules: *pods}
    matchConditions: []
    variables: []
    auditAnnotations: []
    failurePolicy: Fail
    evaluation: {useServerSideApply: true}
    autogen: {}
    webhookConfiguration: {}
    reinvocationPolicy: Never
    mutations:
    - {patchType: ApplyConfiguration, applyConfiguration: {expression: 'Object{}'}}
    - {patchType: JSONPatch, jsonPatch: {expression: '[]'}}
- apiVersion: policies.kyverno.io/v1
  kind: MutatingPolicy
  metadata: {name: p}
  spec:
    matchConstraints: {resourceRules: *pods}
    evaluation: {mutateExisting: {enabled: true}, skipBackgroundRequests: false}
    targetMatchConstraints: {expression: object}
    targetMatchConditions: []
- apiVersion: policies.kyverno.io/v1
  kind: GeneratingPolicy
  metadata: {name: p}
  spec:
    matchConstraints: {resourceRules: *pods}
    matchConditions: []
    variables: []
    auditAnnotations: []
    failurePolicy: Fail
    webhookConfiguration: {}
    useServerSideApply: true
    evaluation:
      mode: Kubernetes
      admission: {enabled: true}
      background: {enabled: true}
      synchronize: {enabled: true}
      generateExisting: {enabled: true}
      orphanDownstreamOnPolicyDelete: {enabled: true}
      skipBackgroundRequests: true
    generate: [{expression: 'true'}, {template: {interpolate: cel, value: '{apiVersion: v1, kind: A}'}}]
- apiVersion: policies.kyverno.io/v1
  kind: PolicyException
  metadata: {name: e}
  spec:
    policyRefs: [{name: p, kind: ValidatingPolicy}]
    matchConditions: []
    images: [a]
    allowedValues: [a]
    expiresAt: '2030-01-01T00:00:00Z'
    reportResult: pass
    properties: {a: b}
    evaluationMode: Kubernetes
- apiVersion: kyverno.io/v2
  kind: ClusterCleanupPolicy
  metadata: {name: p}
  spec:
    schedule: '@daily'
    deletionPropagationPolicy: Orphan
    match: {any: [{resources: {kinds: [Pod]}}]}
    exclude: {all: [{resources: {names: [a]}}]}
    context: []
    conditions: {all: []}
- apiVersion: policies.kyverno.io/v1
  kind: DeletingPolicy
  metadata: {name: p}
  spec:
    schedule: '@daily'
    deletionPropagationPolicy: Orphan
    matchConstraints: {resourceRules: *pods}
    variables: []
    conditions: []
- apiVersion: kyverno.io/v1
  kind: ClusterPolicy
  metadata: {name: triggered}
  spec:
    generateExisting: true
    mutateExistingOnPolicyUpdate: true
    useServerSideApply: true
    rules:
    - name: data
      match: {resources: {kinds: [Service]}}
      skipBackgroundRequests: false
      generate: {apiVersion: v1, kind: Secret, name: a, namespace: a, data: {}, synchronize: true, generateExisting: true, orphanDownstreamOnPolicyDelete: true}
    - {name: clone, match: {resources: {kinds: [Service]}}, generate: {apiVersion: v1, kind: Secret, name: a, clone: {namespace: a, name: a}}}
    - {name: list, match: {resources: {kinds: [Service]}}, generate: {cloneList: {namespace: a, kinds: [v1/Secret], selector: {}}}}
    - name: each
      match: {resources: {kinds: [Service]}}
      generate:
        foreach:
        - {list: request.object, context: [], preconditions: [], apiVersion: v1, kind: Secret, name: a, namespace: a, data: {}}
        - {list: request.object, apiVersion: v1, kind: Secret, name: a, clone: {name: a}}
        - {list: request.object, cloneList: {kinds: [v1/Secret]}}
    - name: targets
      match: {resources: {kinds: [Service]}}
      mutate:
        mutateExistingOnPolicyUpdate: true
        targets: [{apiVersion: v1, kind: Secret, namespace: a, name: a, selector: {}, context: [], preconditions: []}]
        patchStrategicMerge: {a: b}
- apiVersion: kyverno.io/v1
  kind: ClusterPolicy
  metadata: {name: p}
  spec:
    rules:
    - name: images
      match: {resources: {kinds: [Service]}}
      context: [{name: a, imageRegistry: {reference: a, jmesPath: a, imageRegistryCredentials: {secrets: [a], providers: [default], allowInsecureRegistry: false}}}]
      verifyImages:
      - imageReferences: [a]
        skipImageReferences: [b]
        type: Cosign
        failureAction: Enforce
        repository: a
        cosignOCI11: true
        imageRegistryCredentials: {}
        useCache: true
        mutateDigest: true
        verifyDigest: true
        required: true
        attestors: &attestors
        - count: 1
          entries:
          - {keys: {publicKeys: 'k8s://a/b', signatureAlgorithm: sha256, rekor: {pubkey: a, ignoreTlog: true}, ctlog: {pubkey: a, ignoreSCT: true, tsaCertChain: a}}}
          - {keys: {secret: {namespace: a, name: a}}, annotations: {a: b}, repository: a, signatureAlgorithm: sha512}
          - {keys: {kms: 'k8s://a/b'}}
          - {certificates: {cert: a, certChain: a, rekor: {}, ctlog: {}}}
          - {keyless: {roots: a, subject: a, issuer: a, subjectRegExp: a, issuerRegExp: a, additionalExtensions: {oidcIssuer: a}, rekor: {}, ctlog: {}}}
          - {attestor: {entries: [{certificates: {cert: a}}]}}
        attestations: [{name: a, type: a, attestors: *attestors, conditions: []}, {predicateType: a, attestors: *attestors}]
        validate: {message: a, deny: {conditions: []}}
      - {image: a, key: 'k8s://a/b', annotations: {a: b}}
      - {image: a, issuer: a, subject: a, roots: a, additionalExtensions: {oidcIssuer: a}}
    - name: manifests
      match: {resources: {kinds: [Service]}}
      validate:
        manifests:
          attestors: *attestors
          annotationDomain: a
          dryRun: {}
          ignoreFields: [{objects: [{group: a, version: a, kind: a, namespace: a, name: a}], fields: [a]}]
- apiVersion: policies.kyverno.io/v1
  kind: ImageValidatingPolicy
  metadata: {name: p}
  spec:
    matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], resources: [pods], operations: [CREATE]}]}
    matchConditions: []
    variables: []
    auditAnnotations: []
    failurePolicy: Fail
    evaluation: {}
    autogen: {}
    webhookConfiguration: {}
    validationActions: [Deny]
    validations: [{expression: 'true'}]
    images: [{name: a, expression: '[]'}]
    matchImageReferences: [{glob: a}, {expression: 'ref == ""'}]
    credentials: {}
    validationConfigurations: {mutateDigest: true, verifyDigest: true, required: true}
    attestations: [{name: a, intoto: {type: a}}, {name: b, referrer: {type: a}}]
    attestors:
    - {name: a, notary: {certs: {value: a}, tsaCerts: {expression: '""'}}}
    - {name: b, cosign: {key: {data: 'k8s://a/b', hashAlgorithm: sha256}, annotations: {a: b}, trustedRoot: {value: a}}}
    - {name: c, cosign: {key: {expression: '""'}, source: {repository: a, tagPrefix: a, PullSecrets: [{name: a}]}}}
    - {name: d, cosign: {key: {kms: 'k8s://a/b'}, ctlog: {rekorPubKey: a, ctLogPubKey: a, tsaCertChain: a, insecureIgnoreTlog: true, insecureIgnoreSCT: true}}}
    - {name: e, cosign: {certificate: {cert: {value: a}, certChain: {value: a}}}}
    - name: f
      cosign:
        keyless:
          roots: a
          additionalExtensions: {oidcIssuer: a}
          identities: [{subject: a, issuer: a, subjectRegExp: a, issuerRegExp: a, subjectExpression: '""'}]
