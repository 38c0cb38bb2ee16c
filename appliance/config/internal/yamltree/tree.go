// Package yamltree reads YAML into a tree that remembers where each value was written, and fills structs from it.
//
// The YAML library's own decoder would do, but for the errors: these name the setting, its line, the part of the
// user data that it came from, and the nearest known key.
package yamltree

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// These limits hold after aliases are expanded.
const (
	maxText   = 16 << 20
	maxValues = 100_000
	maxDepth  = 64
)

// Kind is a Node's shape.
type Kind int

// The kinds of Node.
const (
	Null Kind = iota
	Scalar
	List
	Map
)

// Node is one value. It has no aliases or merge keys, and shares nothing with another Node.
type Node struct {
	Kind    Kind
	At      Place
	Text    string  // of a Scalar
	Items   []*Node // of a List
	Entries []Entry // of a Map, in the file's order

	tag string
}

// Entry is one key of a Map.
type Entry struct {
	Key   string
	At    Place
	Value *Node
}

// Place is where something was written. Part is empty for the file itself, and Line is 0 if it is not known.
type Place struct {
	Part string
	Line int
}

// Say puts the place before a message.
func (p Place) Say(format string, args ...any) string { return p.Errorf(format, args...).Error() }

// Errorf puts the place before an error.
func (p Place) Errorf(format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	if p.Line > 0 {
		err = fmt.Errorf("line %d: %w", p.Line, err)
	}
	if p.Part != "" {
		err = fmt.Errorf("%s: %w", p.Part, err)
	}
	return err
}

// Parse reads one YAML or JSON document. An empty one is Null.
func Parse(data []byte, part string) (*Node, error) { return new(Parser).Parse(data, part) }

// A Parser reads several documents that share the limits on values and text.
type Parser struct{ values, text int }

// Parse reads one more document.
func (p *Parser) Parse(data []byte, part string) (*Node, error) {
	data = Text(data)
	if err := checkText(data, part); err != nil {
		return nil, err
	}
	root := &Node{At: Place{Part: part}}
	for documents := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		if err := documents.Decode(&document); errors.Is(err, io.EOF) {
			return root, nil
		} else if err != nil {
			return nil, explain(err, data, part)
		}
		b := builder{p, part}
		node, err := b.build(document.Content[0], 0)
		switch {
		case err != nil:
			return nil, err
		case node.Kind == Null:
		case root.Kind == Null:
			root = node
		default:
			return nil, node.At.Errorf(`a second YAML document starts here: remove the "---" before it`)
		}
	}
}

type builder struct {
	*Parser
	part string
}

// count takes text as often as aliases repeat it. They share its memory, but whatever reads the tree does not.
func (b *builder) count(text string, at Place) error {
	if b.text += len(text); b.text > maxText {
		return at.Errorf("the values are larger than %d MiB with their aliases expanded", maxText>>20)
	}
	return nil
}

func (b *builder) build(from *yaml.Node, depth int) (*Node, error) {
	node := &Node{At: Place{b.part, from.Line}}
	if b.values++; b.values > maxValues {
		return nil, node.At.Errorf("the file has more than %d values", maxValues)
	}
	if depth > maxDepth {
		return nil, node.At.Errorf("values are nested more than %d deep", maxDepth)
	}
	if from.Kind == yaml.AliasNode {
		from = from.Alias
	}
	if err := b.count(from.Value, node.At); err != nil {
		return nil, err
	}
	switch node.tag = from.ShortTag(); {
	case from.Kind == yaml.MappingNode:
		node.Kind = Map
		return node, b.buildEntries(node, from, depth)
	case from.Kind == yaml.SequenceNode:
		node.Kind = List
		for _, item := range from.Content {
			child, err := b.build(item, depth+1)
			if err != nil {
				return nil, err
			}
			node.Items = append(node.Items, child)
		}
	case node.tag == "!!binary":
		node.Kind, node.tag = Scalar, "!!str"
		if from.Decode(&node.Text) != nil {
			return nil, node.At.Errorf("a !!binary value must be base64")
		}
	case node.tag != "!!null":
		node.Kind, node.Text = Scalar, from.Value
	}
	return node, nil
}

func (b *builder) buildEntries(node *Node, from *yaml.Node, depth int) error {
	var inherited []Entry
	lines := map[string]int{}
	for pair := range slices.Chunk(from.Content, 2) {
		key, at := pair[0], Place{b.part, pair[0].Line}
		if key.Kind != yaml.ScalarNode {
			return at.Errorf(`a key must be a single word; "{{ }}" needs "## template: jinja" as the file's first line`)
		}
		if err := b.count(key.Value, at); err != nil {
			return err
		}
		if strings.Contains(key.Value, noBreakSpace) {
			return at.Errorf(pastedSpace)
		}
		value, err := b.build(pair[1], depth+1)
		if err != nil {
			return err
		}
		if key.ShortTag() == "!!merge" {
			for _, source := range value.AsList() {
				if source.Kind != Map {
					return at.Errorf(`"<<" takes settings of the form "key: value"`)
				}
				inherited = append(inherited, source.Entries...)
			}
			continue
		}
		if first, ok := lines[key.Value]; ok {
			return at.Errorf("%.64q is already set on line %d: keep one of them", key.Value, first)
		}
		lines[key.Value] = key.Line
		node.Entries = append(node.Entries, Entry{key.Value, at, value})
	}
	for _, entry := range inherited {
		if _, ok := lines[entry.Key]; !ok {
			lines[entry.Key] = entry.At.Line
			node.Entries = append(node.Entries, entry)
		}
	}
	return nil
}

// Get returns a Map's value for key. It is Null if there is none.
func (n *Node) Get(key string) *Node {
	for _, entry := range n.Entries {
		if entry.Key == key {
			return entry.Value
		}
	}
	return &Node{At: n.At}
}

// Take is Get that also removes the key.
func (n *Node) Take(key string) *Node {
	value := n.Get(key)
	n.Entries = slices.DeleteFunc(n.Entries, func(entry Entry) bool { return entry.Key == key })
	return value
}

// AsList returns a List's items, nothing for Null, and any other value as the only item.
func (n *Node) AsList() []*Node {
	if n.Kind == List || n.Kind == Null {
		return n.Items
	}
	return []*Node{n}
}

// Equal reports whether two values mean the same. It takes no longer than the smaller of them does to read.
func (n *Node) Equal(other *Node) bool {
	if n.Kind != other.Kind || len(n.Entries) != len(other.Entries) || !slices.EqualFunc(n.Items, other.Items, (*Node).Equal) {
		return false
	}
	values := map[string]*Node{}
	for _, entry := range n.Entries {
		values[entry.Key] = entry.Value
	}
	for _, entry := range other.Entries {
		if value := values[entry.Key]; value == nil || !value.Equal(entry.Value) {
			return false
		}
	}
	return n.Kind != Scalar || n.Plain() == other.Plain()
}

// Plain returns the value as encoding/json would hold it, for libraries that take no other form.
func (n *Node) Plain() any {
	switch n.Kind {
	case Map:
		values := map[string]any{}
		for _, entry := range n.Entries {
			values[entry.Key] = entry.Value.Plain()
		}
		return values
	case List:
		values := []any{}
		for _, item := range n.Items {
			values = append(values, item.Plain())
		}
		return values
	case Scalar:
		var value any
		if (n.tag == "!!int" || n.tag == "!!float" || n.tag == "!!bool") && n.decodeScalar(&value) {
			return value
		}
		return n.Text
	default:
		return nil
	}
}

func (n *Node) decodeScalar(into any) bool {
	scalar := yaml.Node{Kind: yaml.ScalarNode, Tag: n.tag, Value: n.Text}
	return n.Kind == Scalar && scalar.Decode(into) == nil
}
