//! JMESPath expressions, with the engine's treatment of missing keys.

use jmespath::ast::Comparator;

use super::code::{Code, call, code};
use super::logic::{FALSE, TRUE, Test};
use super::reads::Extent;
use super::scope::{ErrorTests, Evaluated, Scope, Translated, gather};
use super::value::{LIST, Layout, MAP, NULL, NUMBER, Value};
use super::{Untranslatable, functions};
use crate::expr::jmespath::{Expression, Key, Node, Position, Projection, Slot};
use crate::expr::template::{Form, ValueNode};
use crate::policy::{Relation, Tree};

impl Scope<'_> {
    /// Evaluates on `root`, or without one on the variables.
    pub(super) fn expression(&self, expression: &Expression, root: Option<&Value>) -> Translated {
        let fill = |slot: &Slot| match slot {
            Slot::Text(parts) | Slot::Field(parts) => self.joined(parts),
            _ => Err("it nests a variable outside quotes".into()),
        };
        let (slots, errors) = gather(expression.slots().iter().map(fill))?;
        let found = JmesPathTranslator { scope: self, slots }.node(expression.tree(), root)?;
        Ok(found.after(errors))
    }

    /// `None` unless the whole of `tree` is a call of `merge`.
    pub(super) fn overlay(&self, tree: &Tree) -> Option<Overlay> {
        let ValueNode::Text(template) = tree.template.root() else {
            return None;
        };
        let (scope, slots) = (self, Vec::new());
        match template.form() {
            Form::Whole(whole) if whole.slots().is_empty() => {
                JmesPathTranslator { scope, slots }.overlay(whole.tree(), None)
            }
            _ => None,
        }
    }
}

/// The result of `merge`. CEL cannot build it, but can compare two.
pub(super) struct Overlay {
    map: Value,
    fields: Value,
    pub(super) errs: Test,
}

impl Overlay {
    pub(super) fn equals(&self, other: &Self) -> Test {
        let both = Value::typed(
            &Code::list(
                [&self.fields, &self.map, &other.fields, &other.map].map(|it| it.code.clone()),
            ),
            LIST,
        );
        both.bind(|maps| {
            let maps = &maps.code;
            let differs = |key: &Code| {
                let side = |at: usize| code!("{maps}[{at}][?{key}].or({maps}[{}][?{key}])", at + 1);
                side(0).is("!=", side(2))
            };
            !maps.any(|map| map.any(differs))
        })
    }
}

impl Evaluated {
    fn missing_as_null(self) -> Self {
        self.missing_if(FALSE)
    }

    /// Before `[]`, `[?` and `.*`, a function's refusal is null too.
    fn refusal_as_null(mut self) -> Self {
        let refused = std::mem::replace(&mut self.errors.refused, FALSE);
        self.value = Value::choose(&refused, &Value::null(), &self.value);
        self.missing_as_null()
    }
}

/// One of two values that may both be lists.
pub(super) fn either(
    test: &Test,
    then: &Value,
    otherwise: &Value,
) -> Result<Value, Untranslatable> {
    let has_elements =
        |side: &Value| side.may_be(LIST) && side.known_list().is_none_or(|all| !all.is_empty());
    if then.layout.inner_depth != otherwise.layout.inner_depth
        && has_elements(then)
        && has_elements(otherwise)
    {
        return Err("it nests flattened lists too deeply".into());
    }
    Ok(Value::choose(test, then, otherwise))
}

/// [`Value::then`] for a step that may have no translation.
pub(super) fn try_then(
    value: &Value,
    mut make: impl FnMut(&Value) -> Result<Value, Untranslatable>,
) -> Result<Value, Untranslatable> {
    let mut outcome = Ok(());
    let made = value.then(|value| {
        make(value).unwrap_or_else(|reason| {
            outcome = Err(reason);
            Value::null()
        })
    });
    outcome.map(|()| made)
}

struct JmesPathTranslator<'w> {
    scope: &'w Scope<'w>,
    slots: Vec<Value>,
}

/// The value of `@`. `None` is the variables.
type Current<'c> = Option<&'c Value>;

impl JmesPathTranslator<'_> {
    fn node(&self, node: &Node, current: Current) -> Translated {
        let here =
            || current.ok_or_else(|| Untranslatable::from("it reads all the variables at once"));
        if current.is_none()
            && let Some(found) = self.scope.images(node, &self.slots)
        {
            return found;
        }
        match node {
            Node::Current => Ok(here()?.clone().into()),
            Node::Literal(json) => Ok(Value::literal(json).into()),
            Node::Slot(slot) => Ok(self.slot(*slot).into()),
            Node::Field(name) => match current {
                None => self.scope.variable(name),
                Some(map) => {
                    Ok(Evaluated::from(map.select(name)).missing_if(map.is(MAP) & !map.has(name)))
                }
            },
            Node::Follow(slot) => Ok(self.follow(here()?, &self.slot(*slot))),
            Node::Index(Position::Written(index)) => self.index(here()?, *index),
            Node::Chain(steps) => self.chain(steps, current),
            Node::Pipe(sides) => {
                let [first, second] = &**sides;
                let ordered = (current.is_none() && matches!(second, Node::Index(_)))
                    .then(|| self.scope.images_in_order(first));
                let left = ordered
                    .flatten()
                    .unwrap_or_else(|| self.or_null(first, current))?;
                let right = self.node(second, Some(&left.value))?;
                Ok(right.missing_as_null().after(left.errors))
            }
            Node::Or(sides) => {
                let [first, second] = &**sides;
                self.logic(first, self.or_null(second, current)?, true, current)
            }
            Node::And(sides) => {
                let [first, second] = &**sides;
                self.logic(first, self.node(second, current)?, false, current)
            }
            Node::Not(inner) => {
                let Evaluated { value, errors } = self.content(inner, current)?;
                let value = Value::of_test(&!value.is_truthy());
                Ok(Evaluated { value, errors })
            }
            Node::Compare(comparator, sides) => {
                let [first, second] = &**sides;
                let left = self.content(first, current)?;
                let right = self.content(second, current)?;
                let value = compare(comparator, &left.value, &right.value)?;
                Ok(Evaluated { value, ..right }.after(left.errors))
            }
            Node::Flatten(inner) => {
                let Evaluated { value, errors } = self.node(inner, current)?.refusal_as_null();
                let value = if_list(&value, Value::flatten)?;
                Ok(Evaluated { value, errors })
            }
            Node::Values(inner) => {
                let Evaluated { value, errors } = self.node(inner, current)?.refusal_as_null();
                self.scope.reads.content(&value);
                let value = value.then(|map| functions::values(map).or_null_unless(&map.is(MAP)));
                Ok(Evaluated { value, errors })
            }
            Node::Project(projection) => self.project(projection, current),
            Node::List(items) => {
                let (items, errors) = gather(items.iter().map(|item| self.or_null(item, current)))?;
                current.inspect(|value| self.scope.reads.note(value, Extent::Presence));
                let is_null = current.map_or(FALSE, |value| value.is(NULL));
                Ok(Evaluated {
                    value: Value::choose(&is_null, &Value::null(), &Value::list(&items)?),
                    errors: errors.map(|error| !is_null.clone() & error),
                })
            }
            Node::Call(call) => {
                let arguments = call.arguments.iter();
                let (arguments, errors) = gather(arguments.map(|it| self.content(it, current)))?;
                let known = arguments.iter().map(|it| it.known.as_deref());
                let found = match known
                    .collect::<Option<Vec<_>>>()
                    .and_then(|it| call.fold(&it))
                {
                    Some(Some(result)) => Value::literal(&result).into(),
                    Some(None) => Evaluated::from(Value::null()).refused_if(TRUE),
                    None => functions::call(call.function.name, &arguments)?,
                };
                Ok(found.after(errors))
            }
            Node::Index(_) | Node::Slice(_) => {
                Err("it takes a slice or a computed index of a list".into())
            }
            Node::Map(entries) => self.map(entries, current),
        }
    }

    fn map(&self, entries: &[(Key, Node)], current: Current) -> Translated {
        let (values, errors) = gather(entries.iter().map(|(_, it)| self.content(it, current)))?;
        let field = |((key, _), value): (&(Key, Node), Value)| match key {
            Key::Written(key) if value.layout == Layout::default() => Some((key.clone(), value)),
            _ => None,
        };
        let fields = entries.iter().zip(values).map(field).collect::<Option<_>>();
        let map = Value::map(&fields.ok_or("it builds a map of computed keys or flattened lists")?);
        current.inspect(|value| self.scope.reads.note(value, Extent::Presence));
        let is_null = current.map_or(FALSE, |value| value.is(NULL));
        Ok(Evaluated {
            value: Value::choose(&is_null, &Value::null(), &map),
            errors: errors.map(|error| !is_null.clone() & error),
        })
    }

    /// For `merge(map, {key: value})`: the map, and the fields that are laid over it.
    fn overlay(&self, node: &Node, current: Current) -> Option<Overlay> {
        match node {
            Node::Pipe(sides) => {
                let [first, second] = &**sides;
                let left = self.or_null(first, current).ok()?;
                let mut overlay = self.overlay(second, Some(&left.value))?;
                overlay.errs = left.errors.any() | overlay.errs;
                Some(overlay)
            }
            Node::Call(call) if call.function.name == "merge" => {
                let [map, fields] = call.arguments.as_slice() else {
                    return None;
                };
                let [map, fields] = [map, fields].map(|it| self.content(it, current).ok());
                let (map, fields) = (map?, fields?);
                let errs = map.errors.any() | fields.errors.any();
                Some(Overlay {
                    errs: errs | !map.value.is(MAP) | !fields.value.is(MAP),
                    map: map.value,
                    fields: fields.value,
                })
            }
            _ => None,
        }
    }

    /// With a missing key as null.
    fn or_null(&self, node: &Node, current: Current) -> Translated {
        self.node(node, current).map(Evaluated::missing_as_null)
    }

    /// The same, and notes that the rule reads the whole value.
    fn content(&self, node: &Node, current: Current) -> Translated {
        self.or_null(node, current)
            .inspect(|found| self.scope.reads.content(&found.value))
    }

    fn slot(&self, slot: usize) -> Value {
        self.slots.get(slot).cloned().unwrap_or_else(Value::null)
    }

    fn follow(&self, map: &Value, key: &Value) -> Evaluated {
        self.scope.reads.content(map);
        let optional = code!("{}[?{}]", map.code, key.code);
        let missing = map.is(MAP) & !call!("{optional}.hasValue()");
        Evaluated::from(Value::of_optional(optional).or_null_unless(&map.is(MAP)))
            .missing_if(missing)
    }

    fn index(&self, list: &Value, index: i32) -> Translated {
        self.scope.reads.content(list);
        if let Some(items) = list.known_list() {
            let distance = index.unsigned_abs() as usize;
            let found = match index {
                0.. => items.get(distance),
                _ => items.iter().nth_back(distance - 1),
            };
            return Ok(found.map_or_else(Value::null, Value::literal).into());
        }
        if list.layout.is_unordered || list.layout.depth > 0 && index != 0 {
            return Err("it picks by position from a flattened list or a map".into());
        }
        if list.layout.depth > 0 {
            return Ok(list.then(Value::first).into());
        }
        let pick = |list: &Value| {
            let size = code!("size({})", list.code);
            let (position, is_inside) = match index {
                0.. => (code!("{index}"), size.is(">", index)),
                _ => (
                    code!("{size} - {}", index.unsigned_abs()),
                    size.is(">=", index.unsigned_abs()),
                ),
            };
            let element = list.element().with_code(code!("{}[{position}]", list.code));
            element.or_null_unless(&(list.is(LIST) & is_inside))
        };
        Ok(list.then(pick).into())
    }

    fn chain(&self, steps: &[Node], current: Current) -> Translated {
        let names: Vec<&str> = (steps.iter())
            .map_while(|step| match step {
                Node::Field(name) => Some(name.as_str()),
                _ => None,
            })
            .collect();
        let (mut reached, taken) = match (current, names.as_slice(), steps.first()) {
            (None, ["request", path @ ..], _) => {
                let (found, taken) = self.scope.request(path)?;
                (found, taken + 1)
            }
            (.., Some(first)) => (self.node(first, current)?, 1),
            (.., None) => (Value::null().into(), 0),
        };
        for step in steps.iter().skip(taken) {
            let mut next = self.node(step, Some(&reached.value))?;
            if matches!(step, Node::Field(_)) && reached.errors.any() == reached.errors.missing {
                // A field of the null that a missing key leaves is null, and is not itself missing.
                next.errors.missing = reached.errors.missing | next.errors.missing;
            } else {
                next.value = Value::choose(&reached.errors.missing, &Value::null(), &next.value);
                next = next.after(reached.errors);
            }
            reached = next;
        }
        Ok(reached)
    }

    /// `||` keeps a left side that is true, and `&&` one that is not.
    fn logic(&self, left: &Node, right: Evaluated, keeps: bool, current: Current) -> Translated {
        let left = self.content(left, current)?;
        let is_kept = |left: &Value| left.is_truthy().negated_if(!keeps);
        let goes_on = !is_kept(&left.value);
        Ok(Evaluated {
            value: try_then(&left.value, |left| {
                either(&is_kept(left), left, &right.value)
            })?,
            errors: left
                .errors
                .then(right.errors.map(|error| goes_on.clone() & error)),
        })
    }

    /// The list that a projection goes through, less any nulls that it would drop.
    fn projected(&self, projection: &Projection, current: Current) -> Translated {
        let Node::Flatten(inner) = &projection.list else {
            return self.node(&projection.list, current);
        };
        let Evaluated { value, errors } = self.node(inner, current)?.refusal_as_null();
        let drops_null = |_: &Value| {
            let found = self.or_null(&projection.each, Some(&Value::null()));
            projection.filter.is_none()
                && found.is_ok_and(|it| it.value.types == NULL && it.errors.any() == FALSE)
        };
        let flatten = |list: &Value| {
            (list.concatenated().filter(drops_null)).map_or_else(|| list.flatten(), Ok)
        };
        let value = if_list(&value, flatten)?;
        Ok(Evaluated { value, errors })
    }

    fn project(&self, projection: &Projection, current: Current) -> Translated {
        let list = self.projected(projection, current)?;
        let list = match projection.filter {
            Some(_) => list.refusal_as_null(),
            None => list.missing_as_null(),
        };
        self.scope.reads.note(&list.value, Extent::Presence);
        let element = list.value.element();
        let (is_kept, filter_faults) = match &projection.filter {
            Some(filter) => {
                let found = self.content(filter, Some(&element))?;
                (found.value.is_truthy(), found.errors)
            }
            None => (TRUE, ErrorTests::NONE),
        };
        let each = self.or_null(&projection.each, Some(&element))?;
        // Whether it is null decides whether it stays in the list.
        self.scope.reads.note(&each.value, Extent::Presence);
        let errors = filter_faults.then(each.errors.map(|error| is_kept.clone() & error));
        let of_some = |error: Test| {
            list.value
                .bind(|list| list.is(LIST) & list.exists(&element, error.clone()))
        };
        // Which of two elements' errors comes first is lost here, and only a refusal can become null.
        if errors.refused != FALSE && errors.fatal != FALSE {
            return Err("it calls a function on a context variable inside a projection".into());
        }
        Ok(Evaluated {
            value: if_list(&list.value, |list| {
                list.project(&element, &is_kept, &each.value)
            })?,
            errors: list.errors.clone().then(errors.map(of_some)),
        })
    }
}

/// `make` of a list, and null of anything else.
fn if_list(
    value: &Value,
    mut make: impl FnMut(&Value) -> Result<Value, Untranslatable>,
) -> Result<Value, Untranslatable> {
    try_then(value, |list| Ok(make(list)?.or_null_unless(&list.is(LIST))))
}

fn compare(comparator: &Comparator, left: &Value, right: &Value) -> Result<Value, Untranslatable> {
    let relation = match comparator {
        Comparator::Equal | Comparator::NotEqual if !left.is_comparable_to(right) => {
            return Err("it compares flattened lists, or the keys or values of a map".into());
        }
        Comparator::Equal => return Ok(Value::of_test(&left.code.is("==", &right.code))),
        Comparator::NotEqual => return Ok(Value::of_test(&left.code.is("!=", &right.code))),
        Comparator::LessThan => Relation::Less,
        Comparator::LessThanEqual => Relation::LessOrEqual,
        Comparator::GreaterThan => Relation::Greater,
        Comparator::GreaterThanEqual => Relation::GreaterOrEqual,
    };
    Ok(left.then(|left| {
        right.then(|right| {
            let holds = Value::of_test(&left.compare_numbers(relation, right));
            holds.or_null_unless(&(left.is(NUMBER) & right.is(NUMBER)))
        })
    }))
}
