package yamltree

import (
	"encoding"
	"reflect"
)

// Written returns, for encoding/json, the fields of a decoded value that node has keys for. Defaults are left out.
func Written(node *Node, decoded any) any { return written(node, reflect.ValueOf(decoded)) }

func written(node *Node, value reflect.Value) any {
	if value = reflect.Indirect(value); node.Kind == Null || !value.IsValid() {
		return nil
	}
	switch _, isText := value.Interface().(encoding.TextMarshaler); {
	case isText:
	case value.Kind() == reflect.Struct:
		fields, _ := fieldsOf(value.Type())
		object := map[string]any{}
		for _, entry := range node.Entries {
			if field, known := fields[entry.Key]; known {
				object[entry.Key] = written(entry.Value, value.FieldByIndex(field.Index))
			}
		}
		return object
	case value.Kind() == reflect.Slice && value.Len() == len(node.Items):
		var items []any
		for i, item := range node.Items {
			items = append(items, written(item, value.Index(i)))
		}
		return items
	}
	return value.Interface()
}
