package yamltree

import (
	"encoding"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
)

// A Decoder fills structs by their json tags. A Null leaves its field as it was, a field of type *Node takes
// whatever was written, and a []*Node each item that is not Null. A list that is tagged `yaml:"single"` also takes one
// value alone. A string is one line, unless it is tagged `yaml:"lines"`.
type Decoder struct {
	// Unknown is told of each key that no field has. If it is nil, such a key is an error.
	Unknown func(at Place, path, nearest string)

	places map[string]Place
}

// Decode fills what into points to. Messages call the node path.
func (d *Decoder) Decode(node *Node, into any, path string) error {
	if d.places == nil {
		d.places = map[string]Place{}
	}
	return d.decode(node, reflect.ValueOf(into).Elem(), path)
}

// Fault returns err with the setting's path and place, or the place of the nearest setting above it that was written.
func (d *Decoder) Fault(path string, err error) error {
	if path == "" {
		return d.places[""].Errorf("%w", err)
	}
	return d.Place(path).Errorf("%s: %w", path, err)
}

// Place returns where a setting was written, or the nearest one above it.
func (d *Decoder) Place(path string) Place {
	for {
		if at, ok := d.places[path]; ok || path == "" {
			return at
		}
		path = path[:max(strings.LastIndexAny(path, ".["), 0)]
	}
}

func (d *Decoder) expected(path, what string) error {
	return d.Fault(path, fmt.Errorf("expected %s", what))
}

func (d *Decoder) decode(node *Node, into reflect.Value, path string) error {
	d.places[path] = node.At
	if node.Kind == Null {
		return nil
	}
	target := into.Addr().Interface()
	if raw, ok := target.(**Node); ok {
		*raw = node
		return nil
	}
	if raw, ok := target.(*[]*Node); ok && node.Kind == List {
		*raw = slices.DeleteFunc(slices.Clone(node.Items), func(item *Node) bool { return item.Kind == Null })
		return nil
	}
	if text, ok := target.(encoding.TextUnmarshaler); ok || into.Kind() == reflect.String {
		return d.decodeText(node, into, text, path)
	}
	if node.Kind != Map && (into.Kind() == reflect.Struct || into.Kind() == reflect.Map) {
		return d.expected(path, `settings of the form "key: value"`)
	}
	switch into.Kind() {
	case reflect.Pointer:
		into.Set(reflect.New(into.Type().Elem()))
		return d.decode(node, into.Elem(), path)
	case reflect.Struct:
		return d.decodeStruct(node, into, path)
	case reflect.Map:
		return d.decodeMap(node, into, path)
	case reflect.Slice:
		return d.decodeList(node, into, path)
	case reflect.Bool:
		if !node.decodeScalar(target) {
			return d.expected(path, "true or false")
		}
	case reflect.Float64:
		if !node.decodeScalar(target) {
			return d.expected(path, "a number without quotes")
		}
	default:
		if node.tag != "!!int" || !node.decodeScalar(target) {
			return d.expected(path, "a whole number without quotes")
		}
	}
	return nil
}

func (d *Decoder) decodeText(node *Node, into reflect.Value, text encoding.TextUnmarshaler, path string) error {
	if node.Kind != Scalar {
		return d.expected(path, "a single value")
	}
	value := strings.TrimSpace(node.Text)
	if !Printable(value) {
		return d.expected(path, "one line of text, without control characters")
	}
	if text == nil {
		into.SetString(value)
	} else if err := text.UnmarshalText([]byte(value)); err != nil {
		return d.Fault(path, err)
	}
	return nil
}

// Printable reports whether text is safe on a console and in a file that is read by lines.
func Printable(text string) bool {
	return utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) })
}

func (d *Decoder) decodeList(node *Node, into reflect.Value, path string) error {
	if node.Kind != List {
		return d.expected(path, `a list: start each item with "- "`)
	}
	into.SetZero()
	for i, item := range node.Items {
		into.Set(reflect.Append(into, reflect.Zero(into.Type().Elem())))
		if err := d.decode(item, into.Index(i), fmt.Sprintf("%s[%d]", path, i)); err != nil {
			return err
		}
	}
	return nil
}

func (d *Decoder) decodeMap(node *Node, into reflect.Value, path string) error {
	for _, entry := range node.Entries {
		element := reflect.New(into.Type().Elem()).Elem()
		if err := d.decode(entry.Value, element, Join(path, entry.Key)); err != nil {
			return err
		}
		if into.IsNil() {
			into.Set(reflect.MakeMap(into.Type()))
		}
		into.SetMapIndex(reflect.ValueOf(entry.Key), element)
	}
	return nil
}

func (d *Decoder) decodeStruct(node *Node, into reflect.Value, path string) error {
	fields, keys := fieldsOf(into.Type())
	for _, entry := range node.Entries {
		field, ok := fields[entry.Key]
		if !ok {
			nearest, _ := Nearest(entry.Key, keys)
			if d.Unknown == nil {
				d.places[path] = entry.At
				return d.Fault(path, fmt.Errorf("unknown key %.64q; the nearest known key is %q", entry.Key, nearest))
			}
			d.Unknown(entry.At, Join(path, entry.Key), nearest)
			continue
		}
		value := entry.Value
		switch tag := field.Tag.Get("yaml"); {
		case tag == "single":
			value = &Node{Kind: List, At: value.At, Items: value.AsList()}
		case tag == "lines" && value.Kind == Scalar && Printable(strings.Join(strings.Fields(value.Text), "")):
			d.places[Join(path, entry.Key)] = value.At
			into.FieldByIndex(field.Index).SetString(value.Text)
			continue
		}
		if err := d.decode(value, into.FieldByIndex(field.Index), Join(path, entry.Key)); err != nil {
			return err
		}
	}
	return nil
}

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

// Keys returns the keys that the struct T takes.
func Keys[T any]() []string {
	_, keys := fieldsOf(reflect.TypeFor[T]())
	return keys
}

func fieldsOf(parent reflect.Type) (fields map[string]reflect.StructField, keys []string) {
	fields = map[string]reflect.StructField{}
	for _, field := range reflect.VisibleFields(parent) {
		if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); key != "" {
			fields[key], keys = field, append(keys, key)
		}
	}
	return fields, keys
}

// Nearest returns the known key that is most like key, and how many edits apart they are, letter case aside.
func Nearest(key string, known []string) (nearest string, distance int) {
	folded := strings.ToLower(key[:min(len(key), 64)])
	for i, name := range known {
		if edits := levenshtein.ComputeDistance(folded, strings.ToLower(name)); i == 0 || edits < distance {
			nearest, distance = name, edits
		}
	}
	return nearest, distance
}

// Join returns the path of a key below path, in a form that is safe to print.
func Join(path, key string) string {
	if len(key) > 64 || !Printable(key) {
		key = fmt.Sprintf("%.64q", key)
	}
	return strings.TrimPrefix(path+"."+key, ".")
}
