package config

import (
	"cmp"
	"encoding"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v3"
)

// maxValues bounds a document after its aliases are expanded.
const maxValues = 100_000

// A decoder fills a struct from YAML by its json tags. The YAML library's own decoder would do, but for
// the errors: these name the setting's path and line, and the nearest known key.
type decoder struct {
	lines  map[string]int // by path, for the checks that follow decoding
	values int
}

// settingError is a fault in one setting.
type settingError struct {
	path string
	line int
	err  error
}

func (e *settingError) Error() string {
	text := e.err.Error()
	if e.path != "" {
		text = e.path + ": " + text
	}
	if e.line > 0 {
		text = fmt.Sprintf("line %d: %s", e.line, text)
	}
	return text
}

func (e *settingError) Unwrap() error { return e.err }

func faultAt(node *yaml.Node, path, format string, args ...any) error {
	return &settingError{path: path, line: node.Line, err: fmt.Errorf(format, args...)}
}

func (d *decoder) decode(node *yaml.Node, into reflect.Value, path string) error {
	if d.values++; d.values > maxValues {
		return faultAt(node, "", "the configuration has more than %d values", maxValues)
	}
	d.lines[path] = node.Line
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	if node.ShortTag() == "!!null" {
		return nil
	}
	if text, ok := into.Addr().Interface().(encoding.TextUnmarshaler); ok {
		if node.Kind != yaml.ScalarNode {
			return faultAt(node, path, "expected a single value")
		}
		if err := text.UnmarshalText([]byte(node.Value)); err != nil {
			return faultAt(node, path, "%w", err)
		}
		return nil
	}
	switch into.Kind() {
	case reflect.Struct, reflect.Map:
		return d.decodeMapping(node, into, path)
	case reflect.Slice:
		return d.decodeList(node, into, path)
	case reflect.String:
		if node.Kind != yaml.ScalarNode {
			return faultAt(node, path, "expected a single value")
		}
		into.SetString(node.Value)
	case reflect.Bool:
		if node.Decode(into.Addr().Interface()) != nil {
			return faultAt(node, path, "expected true or false")
		}
	case reflect.Float64:
		if node.Decode(into.Addr().Interface()) != nil {
			return faultAt(node, path, "expected a number without quotes")
		}
	default:
		if node.ShortTag() != "!!int" || node.Decode(into.Addr().Interface()) != nil {
			return faultAt(node, path, "expected a whole number without quotes")
		}
	}
	return nil
}

func (d *decoder) decodeList(node *yaml.Node, into reflect.Value, path string) error {
	if node.Kind != yaml.SequenceNode {
		return faultAt(node, path, `expected a list: start each item with "- "`)
	}
	into.Set(reflect.MakeSlice(into.Type(), len(node.Content), len(node.Content)))
	for i, item := range node.Content {
		if err := d.decode(item, into.Index(i), fmt.Sprintf("%s[%d]", path, i)); err != nil {
			return err
		}
	}
	return nil
}

func (d *decoder) decodeMapping(node *yaml.Node, into reflect.Value, path string) error {
	if node.Kind != yaml.MappingNode {
		return faultAt(node, path, `expected settings of the form "key: value"`)
	}
	// Decoding into a map resolves merge keys and refuses a key that is given twice.
	var entries map[string]yaml.Node
	if err := node.Decode(&entries); err != nil {
		return faultAt(node, path, "%w", err)
	}
	keyLines := map[string]int{}
	for i := 0; i < len(node.Content); i += 2 {
		keyLines[node.Content[i].Value] = node.Content[i].Line
	}
	if into.Kind() == reflect.Map {
		into.Set(reflect.MakeMap(into.Type()))
	}
	for _, key := range inFileOrder(entries) {
		value, keyPath := entries[key], strings.TrimPrefix(path+"."+key, ".")
		if into.Kind() == reflect.Map {
			element := reflect.New(into.Type().Elem()).Elem()
			if err := d.decode(&value, element, keyPath); err != nil {
				return err
			}
			into.SetMapIndex(reflect.ValueOf(key), element)
			continue
		}
		field, nearest := fieldByKey(into, key)
		if !field.IsValid() {
			return &settingError{path: path, line: keyLines[key], err: fmt.Errorf("unknown key %q; the nearest known key is %q", key, nearest)}
		}
		if err := d.decode(&value, field, keyPath); err != nil {
			return err
		}
	}
	return nil
}

// fieldByKey returns the field that key names, or else the key that is most like it.
func fieldByKey(parent reflect.Value, key string) (field reflect.Value, nearest string) {
	folded := strings.ToLower(key[:min(len(key), 64)])
	best := -1
	for i := range parent.NumField() {
		name, _, _ := strings.Cut(parent.Type().Field(i).Tag.Get("json"), ",")
		if name == key {
			return parent.Field(i), ""
		}
		if distance := levenshtein.ComputeDistance(folded, strings.ToLower(name)); best < 0 || distance < best {
			best, nearest = distance, name
		}
	}
	return reflect.Value{}, nearest
}

// inFileOrder makes the first error in the file the one that is reported.
func inFileOrder(entries map[string]yaml.Node) []string {
	return slices.SortedFunc(maps.Keys(entries), func(a, b string) int {
		return cmp.Or(entries[a].Line-entries[b].Line, strings.Compare(a, b))
	})
}

// lineOf returns the line of a setting, or of the nearest one above it that was written.
func (d *decoder) lineOf(path string) int {
	for path != "" && d.lines[path] == 0 {
		path = path[:max(strings.LastIndexAny(path, ".["), 0)]
	}
	return d.lines[path]
}
