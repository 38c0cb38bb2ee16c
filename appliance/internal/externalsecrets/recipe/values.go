package recipe

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	maxValues = 1000
	// maxDepth bounds a property's path, each step of which may parse a value.
	maxDepth = 8
)

// values are a Secret's data, which never grow past what a Secret holds.
type values struct {
	data map[string][]byte
	size int
}

func newValues() *values { return &values{data: map[string][]byte{}} }

func (v *values) set(name string, value []byte) error {
	if err := checkName(name); err != nil {
		return err
	}
	v.size += len(value) - len(v.data[name])
	if v.data[name] = value; v.size > core.MaxSecretSize || len(v.data) > maxValues {
		return fmt.Errorf("a Secret holds at most %d MiB in %d values: split this ExternalSecret", core.MaxSecretSize>>20, maxValues)
	}
	return nil
}

func (v *values) decode(name string, value any, strategy string) error {
	plain := text(value)
	for _, tried := range []struct {
		name     string
		encoding *base64.Encoding
	}{{"Base64", base64.StdEncoding}, {"Base64URL", base64.URLEncoding}} {
		if strategy != tried.name && strategy != "Auto" {
			continue
		}
		if decoded, err := tried.encoding.DecodeString(plain); err == nil {
			return v.set(name, decoded)
		} else if strategy != "Auto" {
			return fmt.Errorf("the value of %.80q is not in %s: change it, or the decodingStrategy", name, strategy)
		}
	}
	return v.set(name, []byte(plain))
}

func checkName(name string) error {
	if len(validation.IsConfigMapKey(name)) > 0 {
		return fmt.Errorf("%.80q cannot name a value of a Secret: use up to 253 letters, digits, dashes, dots and underscores", name)
	}
	return nil
}

// text returns a string as it is, and any other value as JSON.
func text(value any) string {
	switch value := value.(type) {
	case nil:
		return ""
	case string:
		return value
	}
	return toJSON(value)
}

func toJSON(value any) string {
	var out strings.Builder
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // it came from JSON or from a template's constant
	return strings.TrimSuffix(out.String(), "\n")
}

// structured opens a string that holds JSON, since `bao kv put` stores every value as a string.
func structured(value any) any {
	if plain, ok := value.(string); ok && json.Valid([]byte(plain)) {
		decoder := json.NewDecoder(strings.NewReader(plain))
		decoder.UseNumber()
		_ = decoder.Decode(&value) // it is valid
	}
	return value
}

// property returns the field of that name, or else follows the name as a path with dots.
func property(data map[string]any, name string) (value any, found bool) {
	if value, found = data[name]; found {
		return value, true
	}
	value = data
	for _, step := range strings.SplitN(name, ".", maxDepth) {
		switch within := structured(value).(type) {
		case map[string]any:
			value, found = within[step]
		case []any:
			i, err := strconv.Atoi(step)
			if found = err == nil && i >= 0 && i < len(within); found {
				value = within[i]
			}
		default:
			found = false
		}
		if !found {
			return nil, false
		}
	}
	return value, true
}

// renamer returns what turns a name from the vault into one for a Secret: the rewrites, and then the conversion.
func renamer(rewrites []rewrite, conversion string) (func(string) string, error) {
	var patterns []*regexp.Regexp
	for _, r := range rewrites {
		pattern, err := compile(r.Regexp.Source)
		if err == nil && (r.Regexp.Source == "" || len(r.Regexp.Target) > maxPattern) {
			err = fmt.Errorf("give regexp a source, and a target of at most %d bytes", maxPattern)
		}
		if err != nil {
			return nil, fmt.Errorf("rewrite: %w", err)
		}
		patterns = append(patterns, pattern)
	}
	return func(name string) string {
		for i, pattern := range patterns {
			if len(name) > maxKey {
				return name // it is refused for its length, before it grows further
			}
			name = pattern.ReplaceAllString(name, rewrites[i].Regexp.Target)
		}
		var converted strings.Builder
		for _, c := range name {
			switch {
			case c >= 'a' && c <= 'z', c >= 'A' && c <= 'Z', c >= '0' && c <= '9', strings.ContainsRune("-._", c):
				converted.WriteRune(c)
			case conversion == "Unicode":
				fmt.Fprintf(&converted, "_U%04x_", c)
			default:
				converted.WriteByte('_')
			}
		}
		return converted.String()
	}, nil
}
