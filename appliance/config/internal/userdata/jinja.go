package userdata

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/nikolalohinski/gonja/v2/builtins"
	jinja "github.com/nikolalohinski/gonja/v2/config"
	"github.com/nikolalohinski/gonja/v2/exec"
	"github.com/nikolalohinski/gonja/v2/loaders"
	"github.com/nikolalohinski/gonja/v2/parser"
	"github.com/nikolalohinski/gonja/v2/tokens"
)

// These limits name the usual mistakes at once. The renderer's limits on time and memory catch the rest.
const (
	maxTemplate = 256 << 10
	maxRange    = 10_000
	maxTokens   = 1000 // in one tag
)

func (u *unpacker) template(p part) error {
	// Jinja takes all three line endings alike.
	source := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(p.data))
	if formOf(p.data) == template {
		// The header becomes an empty line, so that the others keep their numbers.
		start := strings.Index(source, "#")
		_, rest, _ := strings.Cut(source[start:], "\n")
		source = source[:start] + "\n" + rest
	}
	if formOf([]byte(source)) == script {
		return u.unpack(p.holding([]byte(source)))
	}
	if len(source) > maxTemplate {
		return p.at().Errorf("a jinja template may hold %d KiB: move what needs no variables to another part", maxTemplate>>10)
	}
	text, err := u.renderer.render(source, u.Variables())
	if err != nil {
		return p.at().Errorf("render the jinja template: %w", err)
	}
	if err := u.grow(len(text) - len(p.data)); err != nil {
		return err
	}
	rendered := p.holding(text)
	rendered.form = cloudConfig
	if bytes.Count(text, []byte("\n")) != strings.Count(source, "\n") {
		rendered.name = strings.TrimPrefix(p.name+", as rendered", ", ")
	}
	return u.unpack(rendered)
}

func render(source string, variables map[string]any) (text []byte, err error) {
	defer func() {
		// The library panics on some expressions, such as a division by zero.
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%.200s", fmt.Sprint(cause))
		}
	}()
	settings := jinja.New()
	settings.StrictUndefined, settings.TrimBlocks, settings.KeepTrailingNewline = true, true, true
	if err := refuseRecursion(source, settings); err != nil {
		return nil, err
	}
	loader, err := loaders.NewMemoryLoader(map[string]string{"/user-data": source})
	if err != nil {
		return nil, err
	}
	parsed, err := exec.NewTemplate("/user-data", settings, loader, environment())
	if err != nil {
		// The outermost message quotes the whole template, secrets and all.
		return nil, fmt.Errorf("%.200s", fmt.Sprint(errors.Unwrap(err)))
	}
	var out boundedBuffer
	if err := parsed.Execute(&out, exec.NewContext(variables)); err != nil {
		// The messages between the line and the cause quote the template too.
		lines := regexp.MustCompile(`at line (\d+)`).FindAllStringSubmatch(err.Error(), -1)
		for errors.Unwrap(err) != nil {
			err = errors.Unwrap(err)
		}
		cause := err.Error()
		if cause = cause[strings.LastIndex(cause, ": ")+1:]; len(lines) > 0 {
			return nil, fmt.Errorf("line %s: %.200s", lines[len(lines)-1][1], strings.TrimSpace(cause))
		}
		return nil, fmt.Errorf("%.200s", strings.TrimSpace(cause))
	}
	return out.text, nil
}

func refuseRecursion(source string, settings *jinja.Config) error {
	inTag := 0
	for stream := tokens.LexAll(source, settings); !stream.End(); inTag++ {
		switch token := stream.Next(); {
		case token.Type == tokens.Name && token.Val == "recursive":
			return fmt.Errorf("line %d: a loop may not be recursive", token.Line)
		case token.Type == tokens.VariableBegin || token.Type == tokens.BlockBegin || token.Type == tokens.CommentBegin:
			inTag = 0
		case inTag > maxTokens:
			// The parser recurses on brackets, and nothing recovers from a full stack.
			return fmt.Errorf("line %d: a tag has more than %d words and signs: split it with set", token.Line, maxTokens)
		}
	}
	return nil
}

// environment has jinja's filters and tests, and the statements that neither recurse nor read files.
func environment() *exec.Environment {
	statements := map[string]parser.ControlStructureParser{}
	for _, name := range []string{"if", "for", "set", "with", "do", "raw", "filter", "break", "continue"} {
		statements[name], _ = builtins.ControlStructures.Get(name)
	}
	globals := exec.EmptyContext().Update(builtins.GlobalFunctions)
	globals.Set("range", boundedRange())
	return &exec.Environment{
		Context:           globals,
		Filters:           builtins.Filters,
		Tests:             builtins.Tests,
		Methods:           builtins.Methods,
		ControlStructures: exec.NewControlStructureSet(statements),
	}
}

// boundedRange returns jinja's range, with one allowance of numbers for all of its calls.
func boundedRange() func(*exec.VarArgs) ([]int, error) {
	left := maxRange
	return func(call *exec.VarArgs) ([]int, error) {
		bounds := []int{0, 0, 1}
		for i, arg := range call.Args[:min(len(call.Args), len(bounds))] {
			bounds[i] = arg.Integer()
		}
		if len(call.Args) == 1 {
			bounds[0], bounds[1] = 0, bounds[0]
		}
		var numbers []int
		for n, stop, step := bounds[0], bounds[1], bounds[2]; step > 0 && n < stop || step < 0 && n > stop; n += step {
			if left--; left < 0 {
				return nil, fmt.Errorf("range may give %d numbers in all", maxRange)
			}
			numbers = append(numbers, n)
		}
		return numbers, nil
	}
}

type boundedBuffer struct{ text []byte }

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if len(b.text)+len(p) > MaxSize {
		return 0, fmt.Errorf("the result is larger than %d MiB", MaxSize>>20)
	}
	b.text = append(b.text, p...)
	return len(p), nil
}
