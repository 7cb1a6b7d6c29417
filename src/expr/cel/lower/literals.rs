//! Scalars, lists, maps, and the `Object{}` and `JSONPatch{}` of mutations.

use cel::IdedExpr;
use cel::common::ast::{EntryExpr, IdedEntryExpr, ListExpr, LiteralValue, StructExpr};
use serde_json::{Number, Value};

use super::{Lowered, Lowering, depth_above};
use crate::expr::cel::tree::{Node, Typed};
use crate::expr::cel::types::Type;

impl<'t> Lowering<'t> {
    pub(super) fn literal(&self, at: &IdedExpr, literal: &LiteralValue) -> Lowered {
        let (node, kind) = match literal {
            // `dyn`, because null may stand wherever an object could.
            LiteralValue::Null => (Node::Constant(Value::Null), Type::Dyn),
            LiteralValue::Boolean(value) => (Node::Constant((*value.inner()).into()), Type::Bool),
            LiteralValue::Int(value) => (Node::Constant((*value.inner()).into()), Type::Int),
            LiteralValue::UInt(value) => (Node::Uint(*value.inner()), Type::Uint),
            LiteralValue::String(value) => (Node::Constant(value.inner().into()), Type::String),
            LiteralValue::Bytes(value) => (Node::Bytes(value.inner().into()), Type::Bytes),
            LiteralValue::Double(value) => {
                let number = Number::from_f64(*value.inner())
                    .ok_or_else(|| self.error(at, "the number is out of range"))?;
                (Node::Constant(number.into()), Type::Double)
            }
        };
        Ok(Typed::leaf(node, kind))
    }

    pub(super) fn list(&mut self, list: &'t ListExpr) -> Lowered {
        let mut items = Vec::new();
        for (position, element) in list.elements.iter().enumerate() {
            let optional = list.optional_indices.contains(&position);
            items.push((self.element(element, optional)?, optional));
        }
        let constant = items.iter().map(|(item, optional)| match &item.node {
            Node::Constant(value) if !optional => Some(value.clone()),
            _ => None,
        });
        let depth = depth_above(items.iter().map(|(item, _)| item));
        let node = match constant.collect::<Option<Value>>() {
            Some(value) => Node::Constant(value),
            None => Node::List(
                items
                    .into_iter()
                    .map(|(item, optional)| (item.node, optional))
                    .collect(),
            ),
        };
        let kind = Type::List;
        Ok(Typed { node, kind, depth })
    }

    pub(super) fn entries(&mut self, written: &'t [IdedEntryExpr]) -> Lowered {
        let (mut entries, mut depth) = (Vec::new(), 1);
        for entry in written {
            let (key, value, optional) = match &entry.expr {
                EntryExpr::MapEntry(entry) => {
                    (self.lower(&entry.key)?, &entry.value, entry.optional)
                }
                EntryExpr::StructField(field) => {
                    let key = Node::Constant(field.field.as_str().into());
                    (Typed::leaf(key, Type::String), &field.value, field.optional)
                }
            };
            let value = self.element(value, optional)?;
            depth = depth.max(depth_above([&key, &value]));
            entries.push((key.node, value.node, optional));
        }
        let constant = entries.iter().map(|entry| match entry {
            (Node::Constant(Value::String(key)), Node::Constant(value), false) => {
                Some((key.clone(), value.clone()))
            }
            _ => None,
        });
        let node = match constant.collect::<Option<Value>>() {
            Some(value) => Node::Constant(value),
            None => Node::Map(entries),
        };
        let kind = Type::Map;
        Ok(Typed { node, kind, depth })
    }

    /// Both kinds of object evaluate to maps.
    pub(super) fn object(&mut self, at: &IdedExpr, object: &'t StructExpr) -> Lowered {
        let name = object.type_name.as_str();
        if name == "JSONPatch" {
            for entry in &object.entries {
                if let EntryExpr::StructField(field) = &entry.expr
                    && !["op", "path", "from", "value"].contains(&field.field.as_str())
                {
                    let cause = format!(
                        "undefined field '{}': a JSONPatch has op, path, from and value",
                        field.field
                    );
                    return Err(self.error(&field.value, cause));
                }
            }
        } else if name.split('.').next() != Some("Object") {
            let cause = format!("unknown type '{name}': use Object, Object.<field> or JSONPatch");
            return Err(self.error(at, cause));
        }
        self.entries(&object.entries)
    }

    fn element(&mut self, at: &'t IdedExpr, optional: bool) -> Lowered {
        self.expecting(at, if optional { Type::Optional } else { Type::Dyn })
    }
}
