use super::*;
use crate::admission::report::redact::publishable;
use crate::engine::effect::{Downstream, Effect};

fn mutated() -> (Request, RuleResult) {
    let set = set(&[policy("mutate: {patchStrategicMerge: {b: 2}}")]);
    let mut request = create("Pod", "{a: 1}");
    let selection = set.select(request.target());
    let result = mutate(&selection, &mut request, &World::default()).remove(0);
    (request, result)
}

fn on_other_objects() -> Vec<Effect> {
    let (stored, patched) = (
        json!({"kind": "Secret"}),
        json!({"kind": "Secret", "data": {}}),
    );
    vec![
        Effect::Generate(Downstream {
            object: json!({"kind": "NetworkPolicy"}),
            ..Downstream::default()
        }),
        Effect::Patch {
            stored,
            patched,
            subresource: String::new(),
        },
    ]
}

#[test]
fn a_patch_of_the_admitted_object_is_applied_and_not_left_to_the_caller() {
    let (request, result) = mutated();
    assert_eq!(*request.object(), json!({"a": 1, "b": 2}));
    assert_eq!(result.status, Status::Pass);
    assert!(result.effects.is_empty());
}

#[test]
fn effects_on_other_objects_are_left_to_the_caller_in_order() {
    let (_, mut result) = mutated();
    result.effects = on_other_objects();
    result.effects.insert(1, Effect::PatchAdmitted(json!(1)));
    assert_eq!(result.take_patched_object(), Some(json!(1)));
    assert!(result.effects == on_other_objects());
}

#[test]
fn a_result_that_is_published_or_withdrawn_has_no_effects() {
    let (request, mut result) = mutated();
    result.effects = on_other_objects();
    assert!(publishable(&result, request.target()).effects.is_empty());
    result.withdraw("undone".to_owned());
    assert_eq!(result.status, Status::Skip);
    assert!(result.effects.is_empty());
}
