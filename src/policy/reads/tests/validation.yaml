# Matching
- {match: {resources: {kinds: ['*'], names: ['web*']}}, validate: {deny: {}}}
- {match: {resources: {kinds: [Namespace], namespaces: [web]}}, validate: {deny: {}}}
- {match: {resources: {kinds: [Pod], annotations: {team: web}}}, validate: {deny: {}}}
- {match: {resources: {kinds: [Pod], selector: {matchLabels: {'x-*': app}}}}, validate: {deny: {}}}
- {exclude: {resources: {selector: {matchExpressions: [{key: team, operator: In, values: [db]}]}}}, validate: {deny: {}}}
- {exclude: {clusterRoles: [admin]}, validate: {deny: {}}}
- {validate: {deny: {}, message: '{{ request.roles }}'}}
- apiVersion: kyverno.io/v1
  kind: ClusterPolicy
  metadata: {name: p}
  spec:
    webhookConfiguration: {matchConditions: [{name: a, expression: 'object.spec.priority == 1'}]}
    rules: [{name: r, match: {resources: {kinds: [Pod]}}, validate: {deny: {}}}]
- - {context: [{name: os, variable: {jmesPath: request.object.spec.os}}], validate: {deny: {}}}
  - apiVersion: kyverno.io/v2
    kind: PolicyException
    metadata: {name: e}
    spec:
      exceptions: [{policyName: p, ruleNames: ['*']}]
      match: {any: [{resources: {names: [web]}}]}
      conditions: {all: [{key: '{{ os.name }}', operator: Equals, value: linux}]}
- - validate: {podSecurity: {level: baseline}}
  - apiVersion: kyverno.io/v2
    kind: PolicyException
    metadata: {name: e}
    spec:
      exceptions: [{policyName: p, ruleNames: ['*']}]
      match: {any: [{resources: {kinds: [Pod]}}]}
      podSecurity: [{controlName: Host Ports, images: ['*web*']}]
# Patterns
- validate: {pattern: {spec: {containers: [{image: '!*:latest', =(args): 'a | b'}]}}}
- validate: {pattern: {spec: {containers: [{(name): 'd*', resources: {limits: {cpu: '<2'}}}]}}}
- validate: {pattern: {spec: {<(os): {name: linux}, volumes: [{X(nfs): ''}]}}}
- validate: {pattern: {spec: {^(containers): [{name: db}, {args: [a | b]}]}}}
- validate: {pattern: {metadata: {labels: {'x-*': 'a*', team: '*'}}}}
- validate: {pattern: {metadata: {labels: {'{{ request.object.metadata.annotations.team }}': db}}}}
- validate: {pattern: {spec: {os: {'{{ request.object.spec.none || ''name'' }}': linux}}}}
- validate: {pattern: {metadata: {labels: '{{ request.object.spec.nodeSelector }}'}}}
- validate: {pattern: {spec: {containers: [{name: '?*', image: '*$(../name)*'}]}}}
- validate: {pattern: {spec: {os: '{{ @ }}', grid: [[{a: '<3'}], [{a: 3}]]}}}
- validate: {message: '{{ request.object.metadata.uid }}', anyPattern: [{spec: {priority: 2}}, {spec: {hostPID: false}}]}
- {reportProperties: {a: '{{ request.object.spec.os }}'}, validate: {pattern: {kind: Pod}}}
- validate: {podSecurity: {level: privileged}}
- validate: {podSecurity: {level: baseline, version: v1.18}}
- validate: {podSecurity: {level: restricted}}
- {match: {resources: {kinds: [Pod]}}, validate: {podSecurity: {level: baseline}}}
- {match: {resources: {kinds: ['*']}}, validate: {podSecurity: {level: baseline}}}
# Conditions
- {preconditions: [{key: '{{ request.object.spec.os }}', operator: Equals, value: {name: linux}, message: '{{ request.name }}'}], validate: {deny: {}}}
- validate: {deny: {conditions: {any: [{key: '{{ request.object.spec.os || '''' }}', operator: NotEquals, value: ''}]}}}
- validate: {deny: {conditions: [{key: b, operator: AnyIn, value: '{{ request.object.spec.containers[0].args }}'}]}}
- validate: {deny: {conditions: [{key: [{a: '{{ request.object.spec.os }}'}], operator: Equals, value: [{a: {name: linux}}]}]}}
- validate: {deny: {conditions: [{key: {'{{ request.object.spec.os.name }}': 1}, operator: Equals, value: {linux: 1}}]}}
# The author's wildcard counts only if there is none in all that the expression drew on.
- validate: {deny: {conditions: [{key: good.io/a, operator: AnyNotIn, value: "{{ request.object.spec.containers[].join('', ['good.io/*', type(name) && '']) }}"}]}}
- context: [{name: map, configMap: {name: a}}, {name: glob, variable: {jmesPath: 'request.object.spec.containers[0].name && map.data.allowed'}}]
  validate: {deny: {conditions: [{key: good.io/a, operator: NotEquals, value: '{{ glob }}'}]}}
- validate: {foreach: [{list: 'request.object.spec.containers[]', deny: {conditions: [{key: ab, operator: NotEquals, value: "{{ type(element) && 'a*' }}"}]}}]}
# Context
- context:
    - {name: a, variable: {value: {spec: '{{ request.object.spec }}'}, jmesPath: spec.volumes}}
    - {name: a, variable: {jmesPath: 'a[0].none', default: '{{ a[1] }}'}}
  validate: {deny: {}, message: '{{ a.nfs }}'}
- context: [{name: a, configMap: {name: '{{ request.name }}', namespace: '{{ request.object.spec.os.name }}'}}]
  validate: {deny: {}, message: '{{ a }}'}
- context: [{name: a, configMap: {name: a}}, {name: b, variable: {jmesPath: '{{ a.data.query }}'}}]
  validate: {deny: {}, message: '{{ b }}'}
- context:
    - name: a
      apiCall:
        urlPath: '/{{ request.name }}'
        method: POST
        data: [{key: a, value: '{{ request.object.spec.os }}'}]
        jmesPath: "[asked, '{{ request.object.spec.priority }}']"
  validate: {deny: {}, message: '{{ a }}'}
- context: [{name: a, apiCall: {urlPath: /absent, default: '{{ request.object.spec }}'}}]
  validate: {deny: {}, message: '{{ a.os }}'}
- context:
    - name: a
      apiCall:
        service:
          url: 'https://{{ request.name }}'
          caBundle: '{{ request.object.metadata.uid }}'
          headers: [{key: a, value: '{{ request.object.spec.os }}'}]
  validate: {deny: {}, message: '{{ a }}'}
- {match: {resources: {kinds: ['*']}}, validate: {deny: {}, message: '{{ images }}'}}
- imageExtractors: {Widget: [{path: /spec/volumes/*/*, value: server, key: server}, {path: /spec/containers/*/env/*, value: value, key: name}]}
  validate: {deny: {}, message: '{{ images }}'}
- imageExtractors: {Widget: [{path: /spec/os, jmesPath: "join('', [name, '{{ request.name }}'])"}]}
  validate: {deny: {}, message: '{{ images }}'}
# Loops
- validate: {message: '{{ element.name }}', foreach: [{list: request.object.spec.containers, pattern: {image: '!*:latest'}}]}
- validate: {foreach: [{list: request.object.spec.os, elementScope: true, pattern: {name: linux}}]}
- validate: {foreach: [{list: request.object.spec.volumes, elementScope: false, pattern: {spec: {priority: 1}}}]}
- validate: {foreach: [{list: request.object.metadata.finalizers, pattern: {spec: {priority: 1}}}]}
- validate:
    message: '{{ element0.image }} {{ element.value }} {{ elementIndex1 }} {{ limits }}'
    foreach:
      - list: request.object.spec.containers
        context: [{name: limits, variable: {jmesPath: element.resources.limits}}]
        preconditions: [{key: '{{ element.name }}', operator: Equals, value: web}]
        foreach: [{list: element.env, deny: {conditions: [{key: '{{ element1.name }}', operator: Equals, value: B}]}}]
# Assertion trees
- validate: {assert: {object: {spec: {os: {name: linux}, (priority > `0`): true}}}}
- validate: {assert: {object: {spec: {~i.containers: {"(ends_with(image, ':latest') && $i > `0`)": false}}}}}
- validate: {assert: {object: {metadata: {~key.labels: {"($key == 'team' && @ == 'db')": false}}}}}
- validate: {assert: {object: {spec: {containers: [{name: web}, {}]}}}}
- validate: {assert: {object->images: {metadata: {labels: ($images.spec.nodeSelector)}}}}
- validate: {assert: {(object.spec.os == oldObject.spec.os): true}}
- context: [{name: os, variable: {jmesPath: request.object.spec.os}}]
  validate: {assert: {($os.name): linux}, message: '{{ request.object.spec.priority }}'}
