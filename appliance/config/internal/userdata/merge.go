package userdata

import (
	"bytes"
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	jsonpatch "github.com/evanphx/json-patch/v5"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

// Each value is looked up in the rules, and each operation of a patch may move a whole list.
const (
	maxRules      = 1 << 10
	maxOperations = 1000
	maxPatch      = 256 << 10
)

// A merger joins a part to those before it, by cloud-init's rules.
type merger struct {
	options map[string][]string // by "dict", "list" or "str"
	warn    func(string)
}

func (u *unpacker) mergePart(p part) error {
	node, err := u.parser.Parse(p.data, p.name)
	if err != nil || node.Kind == yamltree.Null {
		return err
	}
	if node.Kind != yamltree.Map {
		return node.At.Errorf(`a #cloud-config holds settings of the form "key: value"`)
	}
	m := merger{options: map[string][]string{}, warn: u.Warn}
	header := &yamltree.Node{Kind: yamltree.Scalar, At: p.at(), Text: cmp.Or(p.header.Get("Merge-Type"), p.header.Get("X-Merge-Type"))}
	for _, rules := range []*yamltree.Node{node.Take("merge_how"), node.Take("merge_type"), header} {
		if err := m.learn(rules); err != nil {
			return err
		}
	}
	if len(m.options) == 0 {
		m.options["dict"] = []string{"replace"}
	}
	u.merged = m.merge(u.merged, node, "")
	return nil
}

// learn takes rules as "list(append)+dict(recurse_list)" or as a list. The first rule for a type wins.
func (m *merger) learn(rules *yamltree.Node) error {
	size := 0
	for _, rule := range rules.AsList() {
		texts := []string{rule.Text}
		if rule.Kind != yamltree.Scalar {
			words := slices.Concat(rule.Items, rule.Get("name").AsList(), rule.Get("settings").AsList())
			for _, word := range words {
				texts = append(texts, word.Text)
			}
		}
		text := strings.Join(texts, ",")
		if size += len(text); size > maxRules {
			return rule.At.Errorf("the rules for merging are longer than %d bytes: name each option once", maxRules)
		}
		for one := range strings.SplitSeq(strings.ReplaceAll(strings.ToLower(text), "-", "_"), "+") {
			words := strings.FieldsFunc(one, func(r rune) bool { return strings.ContainsRune("(), \t\r\n", r) })
			if len(words) == 0 {
				continue
			}
			if !slices.Contains([]string{"dict", "list", "str"}, words[0]) {
				return rule.At.Errorf("%.32q is not a merger: write the rule like list(append)+dict(no_replace,recurse_list)+str()", words[0])
			}
			if _, ok := m.options[words[0]]; !ok {
				m.options[words[0]] = words[1:]
			}
		}
	}
	return nil
}

func (m *merger) has(merger string, options ...string) bool {
	return slices.ContainsFunc(m.options[merger], func(option string) bool { return slices.Contains(options, option) })
}

// recurses reports whether a dict or list merges an inner value, instead of choosing one of the two.
func (m *merger) recurses(merger string, next *yamltree.Node) bool {
	switch next.Kind {
	case yamltree.Map:
		return merger == "dict" || m.has(merger, "recurse_dict")
	case yamltree.List:
		return m.has(merger, "recurse_list", "recurse_array")
	default:
		_, isString := next.Plain().(string)
		return isString && m.has(merger, "recurse_str")
	}
}

func (m *merger) merge(old, next *yamltree.Node, path string) *yamltree.Node {
	switch {
	case old.Kind != next.Kind && old.Kind == yamltree.Map:
		return m.choose(old, next, path)
	case old.Kind != next.Kind:
		return m.choose(next, old, path)
	case old.Kind == yamltree.Map:
		m.mergeMaps(old, next, path)
	case old.Kind == yamltree.List && m.options["list"] == nil, old.Kind == yamltree.Scalar && m.options["str"] == nil:
		return m.choose(old, next, path) // the rules name no merger for it
	case old.Kind == yamltree.List:
		m.mergeLists(old, next, path)
	case m.has("str", "append"):
		old.Text += next.Text
	default:
		return m.choose(next, old, path)
	}
	return old
}

func (m *merger) mergeMaps(old, next *yamltree.Node, path string) {
	known := map[string]int{}
	for i, entry := range old.Entries {
		known[entry.Key] = i
	}
	for _, entry := range next.Entries {
		i, ok := known[entry.Key]
		if !ok {
			old.Entries = append(old.Entries, entry)
			continue
		}
		value, keyPath := &old.Entries[i].Value, yamltree.Join(path, entry.Key)
		switch {
		case entry.Value.Kind == yamltree.Null && m.has("dict", "allow_delete"):
			*value = nil
		case m.has("dict", "replace"):
			*value, old.Entries[i].At = m.choose(entry.Value, *value, keyPath), entry.At
		case m.recurses("dict", entry.Value):
			*value = m.merge(*value, entry.Value, keyPath)
		default:
			*value = m.choose(*value, entry.Value, keyPath)
		}
	}
	old.Entries = slices.DeleteFunc(old.Entries, func(entry yamltree.Entry) bool { return entry.Value == nil })
}

func (m *merger) mergeLists(old, next *yamltree.Node, path string) {
	switch {
	case m.has("list", "append"):
		old.Items = append(old.Items, next.Items...)
	case m.has("list", "prepend"):
		old.Items = append(next.Items, old.Items...)
	default:
		// cloud-init goes item by item, and never makes the list longer.
		for i, item := range next.Items {
			switch {
			case i >= len(old.Items):
				m.choose(old, item, path)
			case m.has("list", "no_replace") && !m.has("list", "replace"):
				m.choose(old.Items[i], item, path)
			case m.recurses("list", item):
				old.Items[i] = m.merge(old.Items[i], item, path)
			default:
				old.Items[i] = m.choose(item, old.Items[i], path)
			}
		}
	}
}

// choose returns kept. The default rules surprise people, so what is lost gets a warning.
func (m *merger) choose(kept, lost *yamltree.Node, path string) *yamltree.Node {
	if lost.Kind != yamltree.Null && !kept.Equal(lost) {
		m.warn(lost.At.Say("%s is ignored, because %s sets it too: join them with merge_how", path, cmp.Or(kept.At.Part, "another part")))
	}
	return kept
}

// patch applies a #cloud-config-jsonp part, which is an RFC 6902 patch, to the parts before it.
func (u *unpacker) patch(p part) error {
	text := bytes.TrimSpace(p.data)
	if formOf(text) == jsonPatch {
		text = text[len("#cloud-config-jsonp"):]
	}
	if len(text) > maxPatch {
		return p.at().Errorf("a JSON patch may hold %d KiB: write the settings as a #cloud-config", maxPatch>>10)
	}
	operations, err := jsonpatch.DecodePatch(text)
	if err != nil {
		return p.at().Errorf("this is not a JSON patch: write a list of objects with op, path and value")
	}
	if u.operations += len(operations); u.operations > maxOperations {
		return p.at().Errorf("JSON patches may have %d operations together: write the settings as a #cloud-config", maxOperations)
	}
	document, err := json.Marshal(u.merged.Plain())
	if err == nil {
		options := jsonpatch.NewApplyOptions()
		options.AccumulatedCopySizeLimit = maxPatch
		document, err = operations.ApplyWithOptions(document, options)
	}
	if err != nil {
		return p.at().Errorf("apply the JSON patch: %w", err)
	}
	patched, err := u.parser.Parse(document, "")
	if err != nil {
		return p.at().Errorf("the result of the JSON patch: %w", err)
	}
	if patched.Kind != yamltree.Map {
		return p.at().Errorf(`the JSON patch does not leave settings of the form "key: value"`)
	}
	keepPlaces(patched, u.merged, p.at())
	u.merged = patched
	return nil
}

// keepPlaces gives what a patch left alone its old place, and all else the patch's own.
func keepPlaces(node, before *yamltree.Node, patch yamltree.Place) {
	node.At = patch
	if before != nil && before.Kind == node.Kind && before.Text == node.Text {
		node.At = before.At
	} else {
		before = &yamltree.Node{}
	}
	for i, item := range node.Items {
		var old *yamltree.Node
		if i < len(before.Items) {
			old = before.Items[i]
		}
		keepPlaces(item, old, patch)
	}
	old := map[string]yamltree.Entry{}
	for _, entry := range before.Entries {
		old[entry.Key] = entry
	}
	for i, entry := range node.Entries {
		node.Entries[i].At = cmp.Or(old[entry.Key].At, patch)
		keepPlaces(entry.Value, old[entry.Key].Value, patch)
	}
}
