package recipe

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"text/template"
	"text/template/parse"
)

// maxWork bounds the bytes that one ExternalSecret's templates handle in all.
const maxWork = 16 << 20

var (
	errWork  = fmt.Errorf("the templates handle more than %d MiB: make them simpler", maxWork>>20)
	errLoops = errors.New("Berth does not support range, define, block or template: name each value")
)

// An engine runs a tenant's templates inside the daemon. A template cannot be interrupted, so it may not loop, and each
// function pays for its bytes. That is why they are not Sprig's, which also read the environment and ask DNS.
type engine struct {
	values    map[string]string
	functions template.FuncMap
	left      int
	out       strings.Builder
}

func newEngine(data map[string][]byte) *engine {
	e := &engine{values: map[string]string{}, left: maxWork}
	for name, value := range data {
		e.values[name] = string(value)
	}
	e.functions = e.library()
	return e
}

func (e *engine) pay(bytes int) error {
	if e.left -= bytes; e.left < 0 {
		return errWork
	}
	return nil
}

func (e *engine) Write(data []byte) (int, error) {
	if err := e.pay(len(data)); err != nil {
		return 0, err
	}
	return e.out.Write(data)
}

func (e *engine) renderAll(field string, sources map[string]string) (map[string]string, error) {
	rendered := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(sources)) {
		t, err := template.New(field).Option("missingkey=error").Funcs(e.functions).Parse(sources[name])
		if err == nil && (len(t.Templates()) > 1 || loops(t.Root)) {
			err = errLoops
		}
		if e.out.Reset(); err == nil {
			err = t.Execute(e, e.values)
		}
		if err != nil {
			return nil, fmt.Errorf("the template of %.80q: %w", name, err)
		}
		rendered[name] = e.out.String()
	}
	return rendered, nil
}

func loops(list *parse.ListNode) bool {
	return list != nil && slices.ContainsFunc(list.Nodes, func(node parse.Node) bool {
		switch node := node.(type) {
		case *parse.RangeNode, *parse.TemplateNode:
			return true
		case *parse.IfNode:
			return loops(node.List) || loops(node.ElseList)
		case *parse.WithNode:
			return loops(node.List) || loops(node.ElseList)
		}
		return false
	})
}

// texts turns a function's arguments into strings, and pays for each before it makes the next.
func (e *engine) texts(args []any) (texts []string, err error) {
	for _, arg := range args {
		texts = append(texts, text(arg))
		if err := e.pay(len(texts[len(texts)-1])); err != nil {
			return nil, err
		}
	}
	return texts, nil
}

// function makes a template's function of one that takes count strings, or with -1 any number. Its result may be only a
// few times as long as they are, unless it pays first.
func (e *engine) function(count int, do func(args []string) (string, error)) any {
	return func(args ...any) (string, error) {
		if count >= 0 && len(args) != count {
			return "", fmt.Errorf("it takes %d arguments, not %d", count, len(args))
		}
		texts, err := e.texts(args)
		if err != nil {
			return "", err
		}
		result, err := do(texts)
		if err != nil {
			return "", err
		}
		return result, e.pay(len(result))
	}
}

// library also replaces each of the language's own functions that makes a string.
func (e *engine) library() template.FuncMap {
	unary := func(do func(string) string) any {
		return e.function(1, func(a []string) (string, error) { return do(a[0]), nil })
	}
	binary := func(do func(subject, with string) string) any {
		return e.function(2, func(a []string) (string, error) { return do(a[1], a[0]), nil })
	}
	return template.FuncMap{
		"toString": unary(strings.Clone), "upper": unary(strings.ToUpper), "lower": unary(strings.ToLower), "trim": unary(strings.TrimSpace),
		"trimPrefix": binary(strings.TrimPrefix), "trimSuffix": binary(strings.TrimSuffix), "trimAll": binary(trimAll),
		"quote": unary(strconv.Quote), "squote": unary(func(s string) string { return "'" + s + "'" }),
		"urlquery": unary(url.QueryEscape), "html": unary(template.HTMLEscapeString), "js": unary(template.JSEscapeString),
		"sha256sum": unary(func(s string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(s))) }),
		"b64enc":    unary(func(s string) string { return base64.StdEncoding.EncodeToString([]byte(s)) }),
		"b64dec": e.function(1, func(a []string) (string, error) {
			decoded, err := base64.StdEncoding.DecodeString(a[0])
			return string(decoded), err
		}),
		"default": binary(func(value, otherwise string) string { return cmp.Or(value, otherwise) }),
		"replace": e.function(3, func(a []string) (string, error) { return e.replace(a[2], a[0], a[1]) }),
		"indent":  e.function(2, e.indent),
		"nindent": e.function(2, func(a []string) (string, error) {
			indented, err := e.indent(a)
			return "\n" + indented, err
		}),
		"print":   e.function(-1, func(a []string) (string, error) { return strings.Join(a, ""), nil }),
		"println": e.function(-1, func(a []string) (string, error) { return strings.Join(a, " ") + "\n", nil }),
		"printf":  e.function(-1, printf),
		"toJson": func(value any) (string, error) {
			encoded := toJSON(value)
			return encoded, e.pay(len(encoded))
		},
		"fromJson": func(plain string) (any, error) {
			// A parsed value takes many times the room of its text.
			if err := e.pay(16 * len(plain)); err != nil {
				return nil, err
			}
			if !json.Valid([]byte(plain)) {
				return nil, errors.New("the value is not JSON")
			}
			return structured(plain), nil
		},
	}
}

func (e *engine) replace(subject, old, with string) (string, error) {
	if err := e.pay(strings.Count(subject, old) * len(with)); err != nil {
		return "", err
	}
	return strings.ReplaceAll(subject, old, with), nil
}

// trimAll looks each character up in a map, where strings.Trim would search the whole cutset for it.
func trimAll(subject, cutset string) string {
	cut := map[rune]bool{}
	for _, c := range cutset {
		cut[c] = true
	}
	return strings.TrimFunc(subject, func(c rune) bool { return cut[c] })
}

func (e *engine) indent(args []string) (string, error) {
	width, err := strconv.ParseUint(args[0], 10, 8)
	if err != nil {
		return "", errors.New("its first argument is a width of up to 255")
	}
	margin := strings.Repeat(" ", int(width))
	indented, err := e.replace(args[1], "\n", "\n"+margin)
	return margin + indented, err
}

// printf has no widths and no indexes, with which a few bytes would ask for gigabytes.
func printf(args []string) (string, error) {
	errFormat := errors.New("give a format with one of %s, %v, %d and %q for each further argument")
	if len(args) == 0 {
		return "", errFormat
	}
	var out strings.Builder
	for format, args := args[0], args[1:]; ; {
		before, after, found := strings.Cut(format, "%")
		switch out.WriteString(before); {
		case !found && len(args) == 0:
			return out.String(), nil
		case strings.HasPrefix(after, "%"):
			out.WriteByte('%')
		case after == "" || len(args) == 0 || !strings.Contains("svdq", after[:1]):
			return "", errFormat
		case after[0] == 'q':
			out.WriteString(strconv.Quote(args[0]))
			args = args[1:]
		default:
			out.WriteString(args[0])
			args = args[1:]
		}
		format = after[1:]
	}
}
