package quota

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
)

// Options replace the appliance's settings for the nodes of a gateway's clusters.
type Options struct {
	// DownloadsDir has ARCH/berth for both architectures.
	DownloadsDir, DownloadBase string
	Policy                     string
	PolicyArgs                 map[string]string
}

// ParseOptions reads a gateway's spec.options.
func ParseOptions(options map[string]string) (o Options, err error) {
	for _, name := range slices.Sorted(maps.Keys(options)) {
		value, ok, expected := options[name], false, ""
		switch name {
		case "downloads-dir":
			o.DownloadsDir, ok, expected = value, path.IsAbs(value), "an absolute path"
		case "node-download-base":
			o.DownloadBase, expected = strings.TrimRight(value, "/"), "an http or https URL of letters, digits and -._~:/"
			ok = len(value) <= 2048 && regexp.MustCompile(`^https?://[-a-zA-Z0-9._~:/]+$`).MatchString(o.DownloadBase)
		case "node-policy":
			o.Policy, ok, expected = value, api.IsPolicy(value), "tangled-vouch, only-me, mutuals, open, under-4-cpus or bid-payload"
		case "node-policy-args":
			ok, expected = json.Unmarshal([]byte(value), &o.PolicyArgs) == nil && len(o.PolicyArgs) <= 8, `up to 8 strings in JSON, like {"maxCpus": "2"}`
		default:
			return o, fmt.Errorf("there is no option %.64q: use downloads-dir, node-download-base, node-policy or node-policy-args", name)
		}
		if !ok {
			return o, fmt.Errorf("the option %s is %.80q: expected %s", name, value, expected)
		}
	}
	return o, nil
}

// ParseProvider reads a gateway's spec.clusterProvider.
func ParseProvider(p api.ClusterProvider) (api.NodeSettings, error) {
	nodes := api.NodeSettings{Max: p.ScaleMaxNodes, PodsPerNode: p.ScalePodsPerNode}
	if p.ScaleHold != "" {
		hold, err := time.ParseDuration(p.ScaleHold)
		if err != nil || hold < time.Second {
			return api.NodeSettings{}, errors.New("clusterProvider.scaleHold: expected a duration of at least 1s, such as 2m")
		}
		nodes.Hold = &metav1.Duration{Duration: hold}
	}
	if most := nodes.Max; most != nil && (*most < 1 || *most > config.MaxNodes) {
		return api.NodeSettings{}, fmt.Errorf("clusterProvider.scaleMaxNodes: expected 1 to %d", config.MaxNodes)
	}
	if pods := nodes.PodsPerNode; pods != nil && (*pods < 1 || *pods > 110) {
		return api.NodeSettings{}, errors.New("clusterProvider.scalePodsPerNode: expected 1 to 110")
	}
	return nodes, nil
}
