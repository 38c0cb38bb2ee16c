package routes

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// Zone is the names that belong to one cluster: the labels below Domain that end in a dash and Instance.
// Instance ids are all of one length and have no dash, so no two zones overlap.
type Zone struct {
	Instance, Domain string
	// Port is the one that visitors dial.
	Port int32
}

// Label returns an Ingress's own. It depends on no other Ingress, so it never changes.
func (z Zone) Label(namespace, name string) string {
	words, suffix := name+"-"+namespace, "-"+z.Instance
	// With a dash in the namespace, another pair could give the same words.
	if len(words+suffix) > validation.DNS1123LabelMaxLength || strings.Contains(namespace, "-") || strings.Contains(name, ".") {
		sum := sha256.Sum256([]byte(namespace + "/" + name))
		suffix = fmt.Sprintf("-%x%s", sum[:3], suffix)
		words = words[:min(len(words), validation.DNS1123LabelMaxLength-len(suffix))]
		words = strings.TrimRight(strings.ReplaceAll(words, ".", "-"), "-")
	}
	return words + suffix
}

// Host returns the name of a label.
func (z Zone) Host(label string) string { return label + "." + z.Domain }

// labelOf returns the label of a host, and whether that host is in the zone.
func (z Zone) labelOf(host string) (string, bool) {
	label, below := strings.CutSuffix(host, "."+z.Domain)
	return label, below && strings.HasSuffix(label, "-"+z.Instance) && len(validation.IsDNS1123Label(label)) == 0
}
