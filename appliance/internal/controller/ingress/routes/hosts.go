package routes

import (
	"crypto/tls"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	core "k8s.io/api/core/v1"
	networking "k8s.io/api/networking/v1"
	"k8s.io/utils/ptr"
)

const (
	// maxSecrets is how many of a cluster's Secrets are watched, and maxSecret the size of one.
	maxSecrets = 4 * MaxNames
	maxSecret  = 64 << 10
)

// SecretKey names a Secret.
type SecretKey struct{ Namespace, Name string }

// Secret is one's data.
type Secret map[string][]byte

// ReduceSecret keeps one that is small enough.
func ReduceSecret(in *core.Secret) (Secret, bool) {
	size := 0
	for key, value := range in.Data {
		size += len(key) + len(value)
	}
	return in.Data, size <= maxSecret
}

// Needs are what a plan depends on besides the objects that are always watched.
type Needs struct {
	// Hosts are those outside the zone that Ingresses ask for, the oldest's first.
	Hosts   []string
	Secrets []SecretKey
}

// NeedsOf looks only at the Ingresses that may be served.
func NeedsOf(zone Zone, facts Facts) (needs Needs) {
	ours := classesOf(facts)
	for _, in := range slices.SortedFunc(slices.Values(facts.Ingresses), byAge) {
		if !ours[ptr.Deref(in.Spec.IngressClassName, "")] || len(in.Annotations) > 0 && !guarded(in.Annotations) {
			continue
		}
		for _, rule := range in.Spec.Rules {
			if _, inZone := zone.labelOf(rule.Host); !inZone && rule.Host != "" {
				needs.Hosts = addNew(needs.Hosts, rule.Host, 2*MaxNames)
			}
		}
		for _, key := range append(tlsSecrets(in, ""), passwordSecret(in.Namespace, in.Annotations)) {
			if key.Name != "" {
				needs.Secrets = addNew(needs.Secrets, key, maxSecrets)
			}
		}
	}
	return needs
}

func addNew[T comparable](list []T, item T, most int) []T {
	if len(list) >= most || slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}

func classesOf(facts Facts) map[string]bool {
	ours := map[string]bool{}
	for _, class := range facts.Classes {
		ours[class.Name], ours[""] = true, ours[""] || class.Default
	}
	return ours
}

// tlsSecrets names those that an Ingress gives for a host, or with "" for any.
func tlsSecrets(in *networking.Ingress, host string) (keys []SecretKey) {
	_, parent, _ := strings.Cut(host, ".")
	for _, entry := range in.Spec.TLS {
		if entry.SecretName != "" && (host == "" || slices.Contains(entry.Hosts, host) || slices.Contains(entry.Hosts, "*."+parent)) {
			keys = append(keys, SecretKey{in.Namespace, entry.SecretName})
		}
	}
	return keys
}

// certify gives each name the certificate of the oldest Ingress that has one for it.
func (p *planner) certify(secrets map[SecretKey]Secret) {
	for i := range p.Outcomes {
		o := &p.Outcomes[i]
		for _, label := range o.Labels {
			site, host := p.Sites[label], p.zone.Host(label)
			for _, key := range tlsSecrets(o.Ingress, host) {
				if certificate, err := certificateIn(secrets[key], host); err != nil {
					o.Warn("SecretRefused", "Secret %s is not used for %s, since %v", key.Name, host, err)
				} else if site.Certificate == nil {
					site.Certificate = certificate
				}
			}
		}
	}
}

func certificateIn(secret Secret, host string) (*tls.Certificate, error) {
	if secret == nil {
		return nil, fmt.Errorf("it is missing, or has more than %d KiB", maxSecret>>10)
	}
	pair, err := tls.X509KeyPair(secret[core.TLSCertKey], secret[core.TLSPrivateKeyKey])
	if err != nil {
		return nil, fmt.Errorf("its keys %v are not a certificate in tls.crt and its key in tls.key", slices.Sorted(maps.Keys(secret)))
	}
	if pair.Leaf.VerifyHostname(host) != nil {
		return nil, fmt.Errorf("its certificate is for %.300v", fmt.Sprint(pair.Leaf.DNSNames))
	}
	return &pair, nil
}

// othersLabel matches the names of clusters' APIs and of their zones.
var othersLabel = regexp.MustCompile(`(^|-)[0-9a-f]{16}$`)

// IsAPILabel reports whether a label has the form of a cluster's own.
func IsAPILabel(label string) bool {
	return othersLabel.MatchString(label) && !strings.Contains(label, "-")
}

// CheckHost returns why no Ingress of the cluster can have a host outside its zone, or nil. below is true if the host is a name of
// the operator's domain, and so needs no proof.
func (z Zone) CheckHost(host string, tenant bool) (below bool, err error) {
	label, below := strings.CutSuffix(host, "."+z.Domain)
	// Programs ask these names of a domain for its settings.
	special := slices.Contains([]string{"autoconfig", "autodiscover", "isatap", "mail", "mta-sts", "openpgpkey", "wpad", "www"}, label)
	switch {
	case strings.HasPrefix(host, "*"):
		return below, fmt.Errorf("%s is a wildcard, and Berth serves only single names: give each a rule", host)
	case host == z.Domain || below && (strings.Contains(label, ".") || othersLabel.MatchString(label) || special && tenant):
		return below, fmt.Errorf("%s is not a name of this cluster, so its rule is not served: leave the host out, or write it like %s", host, z.Host("my-app"))
	case !strings.Contains(host, "."):
		return below, fmt.Errorf("%s is not a whole name: write it like %s", host, z.Host(host))
	}
	return below, nil
}
