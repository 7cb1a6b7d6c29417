//! Reads from a create's reply the name and uid that the server really gave.

use serde::Deserialize;

use crate::admission::report::Created;
use crate::k8s::protobuf;

#[derive(Deserialize)]
struct Object {
    metadata: Created,
}

#[derive(Deserialize)]
struct Table {
    rows: [TableRow; 1],
}

#[derive(Deserialize)]
struct TableRow {
    object: Object,
}

/// `None` for a form of reply that does not say.
pub(super) fn read(reply: &[u8]) -> Option<Created> {
    let object = match serde_json::from_slice::<Object>(reply) {
        Ok(object) => object,
        Err(_) => match serde_json::from_slice::<Table>(reply) {
            Ok(Table { rows: [row] }) => row.object,
            Err(_) => serde_json::from_value(protobuf::decode(reply).ok()?).ok()?,
        },
    };
    Some(object.metadata)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_and_tables_name_what_was_created() {
        let object = r#"{"metadata": {"name": "web-x7k2p", "uid": "1"}, "spec": {}}"#;
        let table = format!(r#"{{"metadata": {{}}, "rows": [{{"object": {object}}}]}}"#);
        for reply in [object, &table] {
            let created = read(reply.as_bytes()).unwrap();
            assert_eq!((&*created.name, &*created.uid), ("web-x7k2p", "1"));
        }
        assert!(read(br#"{"kind": "Status", "metadata": {}}"#).is_none());
    }
}
