//! JMESPath expressions, with the engine's treatment of missing keys.

use jmespath::ast::Comparator;
use serde_json::Value as Json;

use super::code::{FALSE, TRUE, Test, call, code};
use super::reads::Extent;
use super::scope::{Faults, Found, Scope, Translated, gather, literal};
use super::text::symbol;
use super::value::{LIST, Layout, MAP, NULL, NUMBER, Value};
use super::{Untranslatable, functions};
use crate::expr::jmespath::{Expression, Node, Position, Projection, Slot};
use crate::policy::Relation;

impl Scope<'_> {
    /// Evaluates on `root`, or without one on the variables.
    pub(super) fn expression(&self, expression: &Expression, root: Option<&Value>) -> Translated {
        let fill = |slot: &Slot| match slot {
            Slot::Text(parts) | Slot::Field(parts) => self.joined(parts),
            _ => Err("it nests a variable outside quotes".into()),
        };
        let (slots, faults) = gather(expression.slots().iter().map(fill))?;
        let found = Walk { scope: self, slots }.node(expression.tree(), root)?;
        Ok(found.after(faults))
    }
}

impl Found {
    fn after(self, earlier: Faults) -> Self {
        let faults = earlier.then(self.faults);
        Self { faults, ..self }
    }

    fn forgiving_missing(mut self) -> Self {
        self.faults.missing = FALSE;
        self
    }

    /// Before `[]`, `[?` and `.*`, a function's refusal is null too.
    fn forgiving_refusal(mut self) -> Self {
        let refused = std::mem::replace(&mut self.faults.refused, FALSE);
        self.value = Value::choose(&refused, &Value::null(), &self.value);
        self.forgiving_missing()
    }
}

/// One of two values that may both be lists.
pub(super) fn either(
    test: &Test,
    then: &Value,
    otherwise: &Value,
) -> Result<Value, Untranslatable> {
    let has_elements = |side: &Value| {
        side.may_be(LIST)
            && side
                .known
                .as_deref()
                .and_then(Json::as_array)
                .is_none_or(|all| !all.is_empty())
    };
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
    make: impl FnOnce(&Value) -> Result<Value, Untranslatable>,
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

struct Walk<'w> {
    scope: &'w Scope<'w>,
    slots: Vec<Value>,
}

/// The value of `@`. `None` is the variables.
type Current<'c> = Option<&'c Value>;

impl Walk<'_> {
    fn node(&self, node: &Node, current: Current) -> Translated {
        let here =
            || current.ok_or_else(|| Untranslatable::from("it reads all the variables at once"));
        match node {
            Node::Current => Ok(here()?.clone().into()),
            Node::Literal(json) => literal(json),
            Node::Slot(slot) => Ok(self.slot(*slot).into()),
            Node::Field(name) => match current {
                None => self.scope.variable(name),
                Some(map) => Ok(field(map.field(name), map.is(MAP) & !map.has(name))),
            },
            Node::Follow(slot) => Ok(self.follow(here()?, &self.slot(*slot))),
            Node::Index(Position::Written(index)) => self.index(here()?, *index),
            Node::Chain(steps) => self.chain(steps, current),
            Node::Pipe(sides) => {
                let [first, second] = &**sides;
                let left = self.lenient(first, current)?;
                let right = self.node(second, Some(&left.value))?;
                Ok(right.forgiving_missing().after(left.faults))
            }
            Node::Or(sides) => {
                let [first, second] = &**sides;
                self.logic(first, self.lenient(second, current)?, true, current)
            }
            Node::And(sides) => {
                let [first, second] = &**sides;
                self.logic(first, self.node(second, current)?, false, current)
            }
            Node::Not(inner) => {
                let found = self.content(inner, current)?;
                Ok(Found {
                    value: Value::of_test(&!found.value.is_truthy()),
                    ..found
                })
            }
            Node::Compare(comparator, sides) => {
                let [first, second] = &**sides;
                let [left, right] = [
                    self.content(first, current)?,
                    self.content(second, current)?,
                ];
                let value = compare(comparator, &left.value, &right.value)?;
                Ok(Found { value, ..right }.after(left.faults))
            }
            Node::Flatten(inner) => {
                let found = self.node(inner, current)?.forgiving_refusal();
                Ok(Found {
                    value: if_list(&found.value, Value::flatten)?,
                    ..found
                })
            }
            Node::Values(inner) => {
                let found = self.node(inner, current)?.forgiving_refusal();
                self.scope.reads.content(&found.value);
                let values = |map: &Value| {
                    Value::choose(&map.is(MAP), &functions::values(map), &Value::null())
                };
                Ok(Found {
                    value: found.value.then(values),
                    ..found
                })
            }
            Node::Project(projection) => self.project(projection, current),
            Node::List(items) => {
                let (items, faults) = gather(items.iter().map(|item| self.lenient(item, current)))?;
                current.inspect(|value| self.scope.reads.note(value, Extent::Presence));
                let is_null = current.map_or(FALSE, |value| value.is(NULL));
                Ok(Found {
                    value: Value::choose(&is_null, &Value::null(), &Value::list(&items)?),
                    faults: faults.map(|fault| !is_null.clone() & fault),
                })
            }
            Node::Call(call) => {
                let (arguments, faults) = gather(
                    call.arguments
                        .iter()
                        .map(|item| self.content(item, current)),
                )?;
                Ok(functions::call(call.function.name, &arguments)?.after(faults))
            }
            Node::Index(_) | Node::Slice(_) => {
                Err("it takes a slice or a computed index of a list".into())
            }
            Node::Map(_) => Err("it builds a map".into()),
        }
    }

    fn lenient(&self, node: &Node, current: Current) -> Translated {
        self.node(node, current).map(Found::forgiving_missing)
    }

    /// A value on all of which the result depends.
    fn content(&self, node: &Node, current: Current) -> Translated {
        self.lenient(node, current)
            .inspect(|found| self.scope.reads.content(&found.value))
    }

    fn slot(&self, slot: usize) -> Value {
        self.slots.get(slot).cloned().unwrap_or_else(Value::null)
    }

    fn follow(&self, map: &Value, key: &Value) -> Found {
        self.scope.reads.content(map);
        let optional = code!("{}[?{}]", map.code, key.code);
        let missing = map.is(MAP) & !call!("{optional}.hasValue()");
        field(
            Value::choose(&map.is(MAP), &Value::of_optional(optional), &Value::null()),
            missing,
        )
    }

    fn index(&self, list: &Value, index: i32) -> Translated {
        if list.layout != Layout::default() {
            return Err("it picks by position from a flattened list or a map".into());
        }
        self.scope.reads.content(list);
        let pick = |list: &Value| {
            let size = code!("size({})", list.code);
            let (position, is_inside) = match index {
                0.. => (code!("{index}"), size.is(">", index)),
                _ => (
                    code!("{size} - {}", index.unsigned_abs()),
                    size.is(">=", index.unsigned_abs()),
                ),
            };
            let element = list.element().spelt(code!("{}[{position}]", list.code));
            Value::choose(&(list.is(LIST) & is_inside), &element, &Value::null())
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
            (None, ["request", path @ ..], _) => self
                .scope
                .request(path)
                .map(|(found, taken)| (found, taken + 1))?,
            (.., Some(first)) => (self.node(first, current)?, 1),
            (.., None) => (Value::null().into(), 0),
        };
        for step in steps.iter().skip(taken) {
            let mut next = self.node(step, Some(&reached.value))?;
            if matches!(step, Node::Field(_)) && reached.faults.any() == reached.faults.missing {
                // A field of the null that a missing key leaves is null, and is not itself missing.
                next.faults.missing = reached.faults.missing | next.faults.missing;
            } else {
                next.value = Value::choose(&reached.faults.missing, &Value::null(), &next.value);
                next = next.after(reached.faults);
            }
            reached = next;
        }
        Ok(reached)
    }

    /// `||` keeps a left side that is true, and `&&` one that is not.
    fn logic(&self, left: &Node, right: Found, keeps: bool, current: Current) -> Translated {
        let left = self.content(left, current)?;
        let is_kept = |left: &Value| {
            if keeps {
                left.is_truthy()
            } else {
                !left.is_truthy()
            }
        };
        let goes_on = !is_kept(&left.value);
        Ok(Found {
            value: try_then(&left.value, |left| {
                either(&is_kept(left), left, &right.value)
            })?,
            faults: left
                .faults
                .then(right.faults.map(|fault| goes_on.clone() & fault)),
        })
    }

    fn project(&self, projection: &Projection, current: Current) -> Translated {
        let list = self.node(&projection.list, current)?;
        let list = match projection.filter {
            Some(_) => list.forgiving_refusal(),
            None => list.forgiving_missing(),
        };
        self.scope.reads.note(&list.value, Extent::Presence);
        let element = list.value.element();
        let (is_kept, filter_faults) = match &projection.filter {
            Some(filter) => {
                let found = self.content(filter, Some(&element))?;
                (found.value.is_truthy(), found.faults)
            }
            None => (TRUE, Faults::NONE),
        };
        let each = self.lenient(&projection.each, Some(&element))?;
        // Whether it is null decides whether it stays in the list.
        self.scope.reads.note(&each.value, Extent::Presence);
        let faults = filter_faults.then(each.faults.map(|fault| is_kept.clone() & fault));
        let of_some = |fault| {
            list.value
                .bind(|list| list.is(LIST) & list.exists(&element, fault))
        };
        // Which of two elements' faults comes first is lost here, and only a refusal is forgiven.
        if faults.refused != FALSE && faults.fatal != FALSE {
            return Err("it calls a function on a context variable inside a projection".into());
        }
        Ok(Found {
            value: if_list(&list.value, |list| {
                list.project(&element, &is_kept, &each.value)
            })?,
            faults: list.faults.clone().then(faults.map(of_some)),
        })
    }
}

fn field(value: Value, missing: Test) -> Found {
    let faults = Faults {
        missing,
        ..Faults::NONE
    };
    Found { value, faults }
}

/// `make` of a list, and null of anything else.
fn if_list(
    value: &Value,
    make: impl FnOnce(&Value) -> Result<Value, Untranslatable>,
) -> Result<Value, Untranslatable> {
    try_then(value, |list| {
        Ok(Value::choose(&list.is(LIST), &make(list)?, &Value::null()))
    })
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
            let holds = code!("double({})", left.code)
                .is(symbol(relation), code!("double({})", right.code));
            Value::choose(
                &(left.is(NUMBER) & right.is(NUMBER)),
                &Value::of_test(&holds),
                &Value::null(),
            )
        })
    }))
}
