//! Kubernetes' label selectors.

use serde_json::Value;

use super::json::JsonExt;

fn labels_of(selector: &Value) -> impl Iterator<Item = (&String, &Value)> {
    selector["matchLabels"].as_object().into_iter().flatten()
}

/// An empty or absent selector matches everything.
pub fn matches(selector: &Value, labels: &Value) -> bool {
    let holds = |expression: &Value| {
        let label = &labels[expression.text("/key")];
        match expression.text("/operator") {
            "In" => expression.items("/values").contains(label),
            "NotIn" => !expression.items("/values").contains(label),
            "Exists" => !label.is_null(),
            _ => label.is_null(),
        }
    };
    labels_of(selector).all(|(key, value)| labels[key] == *value)
        && selector.items("/matchExpressions").iter().all(holds)
}

/// The selector as a list request takes it.
pub fn query(selector: &Value) -> String {
    let term = |expression: &Value| {
        let key = expression.text("/key");
        let values = expression.items("/values").iter().map(|value| value.text("")).collect::<Vec<_>>().join(",");
        match expression.text("/operator") {
            "In" => format!("{key} in ({values})"),
            "NotIn" => format!("{key} notin ({values})"),
            "Exists" => key.to_owned(),
            _ => format!("!{key}"),
        }
    };
    let equal = labels_of(selector).map(|(key, value)| format!("{key}={}", value.text("")));
    equal.chain(selector.items("/matchExpressions").iter().map(term)).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_term_must_hold() {
        let selector = json!({"matchLabels": {"a": "1"}, "matchExpressions": [
            {"key": "b", "operator": "NotIn", "values": ["x", "y"]}, {"key": "c", "operator": "DoesNotExist"},
        ]});
        assert_eq!(query(&selector), "a=1,b notin (x,y),!c");
        let verdicts = [json!({"a": "1"}), json!({"a": "1", "b": "y"}), json!({"a": "1", "c": ""}), json!(null)];
        assert_eq!(verdicts.map(|labels| matches(&selector, &labels)), [true, false, false, false]);
    }
}
