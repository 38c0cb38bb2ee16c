//go:build linux

package kube

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Settings are a cluster's own choices among its processes' flags. The caller has checked each name against a list.
type Settings struct {
	FeatureGates, APIGroups, AdmissionPlugins map[string]bool
	// PublishedIssuer takes the place of the default issuer in new tokens.
	PublishedIssuer string
}

// Digest is empty for the defaults.
func (s Settings) Digest() string {
	if len(s.FeatureGates)+len(s.APIGroups)+len(s.AdmissionPlugins)+len(s.PublishedIssuer) == 0 {
		return ""
	}
	return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, s.FeatureGates, s.APIGroups, s.AdmissionPlugins, s.PublishedIssuer)))
}

// switches returns a flag's value like A=true,B=false.
func switches(states map[string]bool) string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(states)) {
		pairs = append(pairs, fmt.Sprint(name, "=", states[name]))
	}
	return strings.Join(pairs, ",")
}

// flags add to those that a member has already, since each of them may be repeated.
func (s Settings) flags(member Member) (flags []string) {
	if len(s.FeatureGates) > 0 {
		flags = append(flags, "--feature-gates="+switches(s.FeatureGates))
	}
	if member != APIServer {
		return flags
	}
	if len(s.APIGroups) > 0 {
		flags = append(flags, "--runtime-config="+switches(s.APIGroups))
	}
	for _, name := range slices.Sorted(maps.Keys(s.AdmissionPlugins)) {
		flags = append(flags, fmt.Sprintf("--%s-admission-plugins=%s", map[bool]string{true: "enable", false: "disable"}[s.AdmissionPlugins[name]], name))
	}
	return flags
}
