- mutate: {patchStrategicMerge: {metadata: {labels: {+(team): a, app: web, x-1: null}}}}
- mutate: {patchStrategicMerge: {metadata: {labels: {'{{ request.object.metadata.labels."x-1" }}': web}}}}
- mutate: {patchStrategicMerge: {metadata: {labels: '{{ request.object.spec.nodeSelector }}'}}}
- mutate: {patchStrategicMerge: {metadata: {finalizers: [b], ownerReferences: [{uid: u2, kind: Job}]}}}
- mutate: {patchStrategicMerge: {spec: {os: {$patch: replace, name: linux}}}}
- mutate: {patchStrategicMerge: {spec: {tolerations: [{key: a, effect: NoSchedule}]}}}
- mutate: {patchStrategicMerge: {spec: {tolerations: [{(key): a, effect: NoExecute}], =(a): b}}}
- mutate: {patchStrategicMerge: {spec: {volumes: [{name: b, $patch: delete}]}}}
- mutate: {patchStrategicMerge: {spec: {volumes: [{$patch: replace}, {name: c}]}}}
- mutate: {patchStrategicMerge: {spec: {containers: [{name: db, tty: true}, {name: new, image: a}]}}}
- mutate: {patchStrategicMerge: {spec: {containers: [{name: web, ports: [{containerPort: 53, hostPort: 1}]}]}}}
- mutate: {patchStrategicMerge: {spec: {containers: [{(image): '*:latest', resources: {limits: {+(cpu): 3, +(memory): 1}}}]}}}
- mutate: {patchStrategicMerge: {spec: {containers: [{(image): '*:1', image: 'a:2'}, {(image): '*:latest', image: 'a:1'}]}}}
# This swaps two namesakes, which changes nothing unless they differ elsewhere.
- mutate: {patchStrategicMerge: {spec: {ephemeralContainers: [{(image): '*:4', image: 'good.io/debug:3'}, {(image): '*:3', image: 'good.io/debug:4'}]}}}
- mutate: {patchStrategicMerge: {spec: {containers: [{name: web, ports: [{(hostPort): 80, hostIP: a}]}]}}}
- mutate: {patchStrategicMerge: {spec: {containers: [{(name): web, ports: [{(hostPort): 80, hostIP: a}]}]}}}
- mutate: {patchStrategicMerge: {spec: {containers: [{<(image): '*:latest'}], priority: 2}}}
- mutate: {patchStrategicMerge: {(metadata): {labels: {'x-*': app}}, spec: {priority: 2}}}
- mutate: {patchStrategicMerge: {spec: {(os): {+(name): a, +(extra): b}}}}
- mutate: {patchStrategicMerge: {metadata: {(labels): '{{ request.object.spec.nodeSelector }}', uid: a}}}
- context: [{name: a, variable: {value: '{{ request.object.spec.os.name }}'}}]
  preconditions: {any: [{key: '{{ request.object.spec.priority }}', operator: Equals, value: 1}]}
  mutate: {patchStrategicMerge: {spec: {hostPID: false}}}
- context: [{name: a, variable: {value: a, jmesPath: "'{{ b.name }}'"}}, {name: b, variable: {jmesPath: request.object.spec.os}}]
  mutate: {patchStrategicMerge: {spec: {hostPID: false}}}
- mutate: {patchesJson6902: '[{op: add, path: /metadata/labels/team, value: db}]'}
- mutate: {patchesJson6902: '[{op: add, path: /spec/tolerations/-, value: "{{ request.object.spec.os }}"}]'}
- mutate: {patchesJson6902: '[{op: add, path: /spec/containers/-1/env/2/name, value: a}]'}
- mutate: {patchesJson6902: '[{op: add, path: /spec/affinity/terms/-1/expressions/-1, value: a}]'}
- mutate: {patchesJson6902: '[{op: add, path: /spec/tolerations/-/key, value: a}, {op: add, path: /spec/volumes/-1/name, value: a}]'}
- mutate: {patchesJson6902: '[{op: remove, path: /spec/containers/0}]'}
- mutate: {patchesJson6902: '[{op: remove, path: /metadata/annotations/container.apparmor.security.beta.kubernetes.io~1web}]'}
- mutate: {patchesJson6902: '[{op: move, from: /spec/os, path: /spec/nodeSelector}]'}
- mutate: {patchesJson6902: '[{op: test, path: /spec/os, value: {name: linux}}, {op: replace, path: /spec/priority, value: 2}]'}
- context: [{name: patch, variable: {value: [{op: add, path: /spec/priority, value: 1}]}}]
  mutate: {patchesJson6902: '{{ patch }}'}
- mutate:
    foreach:
      - list: request.object.spec.containers
        patchStrategicMerge: {spec: {containers: [{name: '{{ element.name }}', image: 'b.io/{{ images.containers."{{ element.name }}".name }}'}]}}
      - list: request.object.spec.containers
        preconditions: [{key: '{{ element.resources.limits.cpu }}', operator: Equals, value: 2}]
        patchesJson6902: '[{op: add, path: "/spec/containers/{{ elementIndex }}/args", value: [a]}]'
- mutate: {foreach: [{list: request.object.metadata.finalizers, patchesJson6902: '[{op: add, path: "/spec/nodeSelector/x-{{ elementIndex }}", value: a}]'}]}
- mutate: {foreach: [{list: "['/spec/os/name']", patchesJson6902: '[{op: remove, path: "{{ element }}"}]'}]}
- mutate: {foreach: [{list: request.object.spec.containers, patchesJson6902: '[{op: add, path: "/metadata/labels/{{ element.name }}", value: a}]'}]}
- mutations: [{patchType: ApplyConfiguration, applyConfiguration: {expression: "Object{metadata: Object.metadata{labels: {'app': 'web', '(a)': 'b'}}}"}}]
- mutations: [{patchType: ApplyConfiguration, applyConfiguration: {expression: "Object{metadata: {'labels': {object.metadata.name: 'a'}}, spec: {'os': object.spec.nodeSelector}}"}}]
- mutations: [{patchType: ApplyConfiguration, applyConfiguration: {expression: "Object{spec: {'tolerations': [{'key': 'a', 'effect': 'NoSchedule'}]}}"}}]
- matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: ['*'], resources: [pods]}]}
  variables: [{name: all, expression: "object.spec.containers.map(c, Object.spec.containers{name: c.name, tty: has(c.args)})"}]
  auditAnnotations: [{key: a, valueExpression: 'string(object.metadata.uid)'}]
  reinvocationPolicy: IfNeeded
  mutations:
    - {patchType: ApplyConfiguration, applyConfiguration: {expression: 'Object{spec: Object.spec{containers: variables.all}}'}}
    - {patchType: JSONPatch, jsonPatch: {expression: "[JSONPatch{op: 'remove', path: '/spec/os'}]"}}
- mutations: [{patchType: JSONPatch, jsonPatch: {expression: "has(object.spec.os) ? [JSONPatch{op: 'copy', from: '/spec/volumes', path: '/metadata/labels/' + jsonpatch.escapeKey('team')}] : []"}}]
- mutations: [{patchType: JSONPatch, jsonPatch: {expression: "[0, 1].map(i, [JSONPatch{op: 'add', path: '/spec/containers/' + string(i) + '/name', value: 'web'}]).flatten()"}}]
- mutations: [{patchType: JSONPatch, jsonPatch: {expression: "[{'op': 'remove', 'pa' + 'th': '/spec/os'}]"}}]
- mutations: [{patchType: JSONPatch, jsonPatch: {expression: "[JSONPatch{op: 'remove', path: '/spec/os'}].filter(p, true)"}}]
