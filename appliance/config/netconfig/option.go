package netconfig

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// An option is one of the kernel's for a bond or a bridge, under each name that a format has for it.
type option struct {
	names string        // the kernel's is first
	words string        // its values in the kernel's order, if it has words for them
	unit  time.Duration // if it is a time
}

func (o option) has(name string) bool { return slices.Contains(strings.Fields(o.names), name) }

// set stores the value under the kernel's name.
func (o option) set(values *map[string]int, text string) error {
	value, err := o.parse(text)
	if err != nil {
		return err
	}
	if *values == nil {
		*values = map[string]int{}
	}
	(*values)[strings.Fields(o.names)[0]] = value
	return nil
}

func (o option) parse(text string) (int, error) {
	words := strings.Fields(o.words)
	if i := slices.Index(words, strings.ToLower(text)); i >= 0 {
		return i, nil
	}
	if n, err := strconv.ParseUint(text, 10, 31); err == nil && (len(words) == 0 || int(n) < len(words)) {
		return int(n), nil
	}
	if d, err := time.ParseDuration(text); err == nil && o.unit > 0 && d >= 0 && d <= 24*time.Hour {
		return int(d / o.unit), nil
	}
	return 0, fmt.Errorf("%.32q is not %s", text, cmp.Or(strings.Join(words, " or "), "a whole number"))
}
