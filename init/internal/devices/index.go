//go:build linux

package devices

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
)

// index holds what depmod wrote about the modules. Names have underscores, as the kernel's do.
type index struct {
	// files maps a name to the name of its file, without the suffix.
	files   map[string]string
	aliases []alias
	// needs maps a name to the modules that it links against.
	needs map[string][]string
	// wants maps a name to the names or aliases that should be loaded before it.
	wants map[string][]string
}

type alias struct {
	// prefix is the pattern up to its first wildcard. It rules out nearly every alias cheaply.
	prefix, pattern, module string
}

func readIndex(dir fs.FS) (*index, error) {
	x := &index{files: map[string]string{}, needs: map[string][]string{}, wants: map[string][]string{}}
	for file, add := range map[string]func([]string){"modules.dep": x.addDep, "modules.alias": x.addAlias, "modules.softdep": x.addSoftdep} {
		text, err := fs.ReadFile(dir, file)
		if err != nil {
			return nil, fmt.Errorf("read the list of kernel modules: %w", err)
		}
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) > 0 && fields[0] != "#" {
				add(fields)
			}
		}
	}
	return x, nil
}

func (x *index) addDep(fields []string) {
	file := stem(fields[0])
	name := canonical(file)
	x.files[name] = file
	for _, dep := range fields[1:] {
		x.needs[name] = append(x.needs[name], canonical(stem(dep)))
	}
}

func (x *index) addAlias(fields []string) {
	if len(fields) != 3 {
		return
	}
	prefix := fields[1]
	if i := strings.IndexAny(prefix, "*?["); i >= 0 {
		prefix = prefix[:i]
	}
	x.aliases = append(x.aliases, alias{prefix: prefix, pattern: fields[1], module: canonical(fields[2])})
}

func (x *index) addSoftdep(fields []string) {
	before := false
	for _, field := range fields[min(2, len(fields)):] {
		if strings.HasSuffix(field, ":") {
			before = field == "pre:"
		} else if before {
			x.wants[canonical(fields[1])] = append(x.wants[canonical(fields[1])], field)
		}
	}
}

// resolve returns the modules that a name or a modalias stands for.
func (x *index) resolve(name string) []string {
	if _, ok := x.files[canonical(name)]; ok {
		return []string{canonical(name)}
	}
	// A modalias is not a path, so a star must match a slash too.
	name = strings.ReplaceAll(name, "/", "_")
	var modules []string
	for _, a := range x.aliases {
		if !strings.HasPrefix(name, a.prefix) || slices.Contains(modules, a.module) {
			continue
		}
		if match, _ := path.Match(a.pattern, name); match {
			modules = append(modules, a.module)
		}
	}
	return modules
}

// plan returns a module after everything that should be loaded before it.
func (x *index) plan(module string) []string {
	var order []string
	seen := map[string]bool{}
	var visit func(string)
	visit = func(name string) {
		if seen[name] {
			return
		}
		seen[name] = true
		for _, want := range x.wants[name] {
			for _, provider := range x.resolve(want) {
				visit(provider)
			}
		}
		for _, need := range x.needs[name] {
			visit(need)
		}
		order = append(order, name)
	}
	visit(module)
	return order
}

func stem(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".ko")
	return name
}

func canonical(name string) string { return strings.ReplaceAll(name, "-", "_") }
