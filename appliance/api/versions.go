package api

import (
	"fmt"
	"regexp"
	"strings"
	"time"
)

// KubernetesVersion is one that a cluster can be given.
//
// +kubebuilder:object:generate=false
type KubernetesVersion struct {
	Version string        `json:"version"`
	Source  VersionSource `json:"source"`
	// Default is true of the one that a new cluster gets.
	Default bool `json:"default"`
	// EndsAt is when Kubernetes stops mending its minor version, and Ended is true from then on.
	EndsAt time.Time `json:"endsAt"`
	Ended  bool      `json:"ended"`
}

// KubernetesVersionList is newest first.
//
// +kubebuilder:object:generate=false
type KubernetesVersionList struct {
	Items []KubernetesVersion `json:"items"`
}

// Versions returns the numbers of each item.
func (l KubernetesVersionList) Versions() (all []string) {
	for _, item := range l.Items {
		all = append(all, item.Version)
	}
	return all
}

// VersionSource says where a version's programs come from.
type VersionSource string

// The sources. A built-in version is Berth's own build, which runs a control plane as one process.
const (
	VersionBuiltIn      VersionSource = "BuiltIn"
	VersionInstalled    VersionSource = "Installed"
	VersionDownloadable VersionSource = "Downloadable"
)

// ParseWantedVersion is like ParseVersion, but also takes a minor version such as 1.37.
func ParseWantedVersion(version string) (string, error) {
	plain := strings.TrimPrefix(strings.ToLower(version), "v")
	if ok, _ := regexp.MatchString(`^1\.(3[3-9]|[4-9][0-9])(\.(0|[1-9][0-9]{0,2}))?$`, plain); !ok {
		return "", fmt.Errorf("%.40q is not a Kubernetes version that Berth runs: write it like 1.37 or 1.37.3, from 1.33 on; `berth cluster versions` lists them", version)
	}
	return plain, nil
}

// ParseVersion returns a Kubernetes version in the form that objects carry, without a leading v.
func ParseVersion(version string) (string, error) {
	plain, err := ParseWantedVersion(version)
	if err != nil || IsMinor(plain) {
		return "", fmt.Errorf("%.40q is not a Kubernetes version that Berth runs: give all three numbers of 1.33.0 or later, such as 1.37.3", version)
	}
	return plain, nil
}

// IsMinor reports whether a version leaves its patch number open.
func IsMinor(version string) bool { return strings.Count(version, ".") == 1 }

// Matches reports whether a version is the wanted one, or a patch of it.
func Matches(wanted, version string) bool {
	return version == wanted || strings.HasPrefix(version, wanted+".")
}
