package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation/field"
	objects "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/api"
)

// settingFlags are those of a cluster's spec that only a daemon takes. Each changes the spec only if it is given.
type settingFlags struct {
	set   *pflag.FlagSet
	edits map[string]func(*api.Cluster) error
}

func addSettings(cmd *cobra.Command) *settingFlags {
	s := &settingFlags{pflag.NewFlagSet("", pflag.ContinueOnError), map[string]func(*api.Cluster) error{}}
	s.addBasics()
	s.addLimits()
	s.addFeatures("feature-gates", "feature gates", func(f *api.Features) *map[string]bool { return &f.FeatureGates })
	s.addFeatures("api-groups", "API groups' versions", func(f *api.Features) *map[string]bool { return &f.APIGroups })
	s.addFeatures("admission-plugins", "admission plugins", func(f *api.Features) *map[string]bool { return &f.AdmissionPlugins })
	s.addOIDC(cmd)
	cmd.Flags().AddFlagSet(s.set)
	return s
}

func (s *settingFlags) names() []string { return slices.Sorted(maps.Keys(s.edits)) }

// apply makes the changes, and refuses what no daemon would take.
func (s *settingFlags) apply(cluster *api.Cluster) error {
	for _, name := range s.names() {
		if !s.set.Changed(name) {
			continue
		}
		if err := s.edits[name](cluster); err != nil {
			return fmt.Errorf("--%s: %w", name, err)
		}
	}
	if provider := cluster.Spec.OIDC; provider != nil && s.set.Changed("oidc-issuer") && provider.Issuer == "" {
		cluster.Spec.OIDC = nil
	} else if provider != nil && (provider.Issuer == "" || provider.ClientID == "") {
		return errors.New("an OIDC provider needs both --oidc-issuer and --oidc-client-id")
	}
	return cluster.Spec.Limits.Check()
}

func (s *settingFlags) addSwitch(name, usage string, edit func(spec *api.ClusterSpec, on bool)) {
	on := s.set.Bool(name, false, usage)
	s.edits[name] = func(c *api.Cluster) error {
		edit(&c.Spec, *on)
		return nil
	}
}

func (s *settingFlags) addText(name, usage string, edit func(spec *api.ClusterSpec, text string) error) {
	text := s.set.String(name, "", usage)
	s.edits[name] = func(c *api.Cluster) error { return edit(&c.Spec, *text) }
}

func (s *settingFlags) addBasics() {
	s.addSwitch("vault", "give it an OpenBao server of its own, and sync its ExternalSecrets", func(spec *api.ClusterSpec, on bool) { spec.Vault = on })
	s.addSwitch("sleep-workloads", "let it sleep with its Deployments and StatefulSets, until a visitor comes", func(spec *api.ClusterSpec, on bool) { spec.SleepWorkloads = on })
	s.addSwitch("publish-issuer", "serve its ServiceAccount issuer's discovery documents to anyone", func(spec *api.ClusterSpec, on bool) { spec.PublishIssuer = on })
	s.addSwitch("own-metrics-server", "leave the Metrics API to a server that you install", func(spec *api.ClusterSpec, on bool) { spec.Metrics = new(!on) })

	var sleepAfter duration
	s.set.Var(&sleepAfter, "sleep-after", "put it to sleep when it has been idle this long; 0 is never")
	s.edits["sleep-after"] = func(c *api.Cluster) (err error) {
		c.Spec.SleepAfter, err = timer(sleepAfter)
		return err
	}
	local := s.set.Int32("local-nodes", 0, "run this `number` of nodes on the host itself, which makes the cluster's admin root there")
	s.edits["local-nodes"] = func(c *api.Cluster) error {
		if c.Spec.Nodes.Local = *local; *local < 0 || *local > api.MaxLocalNodes {
			return fmt.Errorf("give 0 to %d", api.MaxLocalNodes)
		}
		return nil
	}
	given := s.set.StringArray("label", nil, "give it a label, as `KEY=VALUE`, or remove one with KEY-; can be repeated")
	s.edits["label"] = func(c *api.Cluster) error {
		for _, label := range *given {
			if key, value, set := strings.Cut(label, "="); set {
				metav1.SetMetaDataLabel(&c.ObjectMeta, key, value)
			} else if key, remove := strings.CutSuffix(label, "-"); remove {
				delete(c.Labels, key)
			} else {
				return fmt.Errorf("write %q as KEY=VALUE", label)
			}
		}
		if wrong := metavalidation.ValidateLabels(c.Labels, field.NewPath("labels")); len(wrong) > 0 {
			return wrong[0]
		}
		return nil
	}
}

func (s *settingFlags) addLimits() {
	add := func(name, what string, limit func(*api.ClusterLimits) **resource.Quantity) {
		s.addText(name, what+`, or "" for the appliance's limit`, func(spec *api.ClusterSpec, text string) error {
			if *limit(&spec.Limits) = nil; text == "" {
				return nil
			}
			// The configuration's sizes end in B.
			amount, err := resource.ParseQuantity(strings.TrimSuffix(text, "B"))
			if *limit(&spec.Limits) = &amount; err != nil {
				return fmt.Errorf("write %q like 2, 500m or 4Gi", text)
			}
			return nil
		})
	}
	add("memory", "its control plane's memory, as a `size`", func(l *api.ClusterLimits) **resource.Quantity { return &l.Memory })
	add("cpus", "its control plane's `number` of processors", func(l *api.ClusterLimits) **resource.Quantity { return &l.CPUs })
	add("storage", "the `size` of its objects", func(l *api.ClusterLimits) **resource.Quantity { return &l.Storage })
	add("write-rate", "the `size` that it may write in a second", func(l *api.ClusterLimits) **resource.Quantity { return &l.WriteRate })
	ports := s.set.Int32("load-balancer-ports", 0, "the `number` of the appliance's ports that its Services may have")
	s.edits["load-balancer-ports"] = func(c *api.Cluster) error {
		c.Spec.Limits.LoadBalancerPorts = ports
		return nil
	}
}

func (s *settingFlags) addFeatures(name, what string, of func(*api.Features) *map[string]bool) {
	given := s.set.StringSlice(name, nil, "turn "+what+" on or off, as a `list` like A=true,B=false; A= goes back to the default")
	s.edits[name] = func(c *api.Cluster) (err error) {
		features := of(&c.Spec.Features)
		if *features == nil {
			*features = map[string]bool{}
		}
		for _, item := range *given {
			switch feature, value, valued := strings.Cut(strings.TrimSpace(item), "="); {
			case !valued:
				(*features)[feature] = true
			case value == "":
				delete(*features, feature)
			default:
				if (*features)[feature], err = strconv.ParseBool(value); err != nil {
					return fmt.Errorf("write %q as %s=true or %[2]s=false", item, feature)
				}
			}
		}
		return nil
	}
}

func (s *settingFlags) addOIDC(cmd *cobra.Command) {
	provider := func(spec *api.ClusterSpec) *api.OIDC {
		spec.OIDC = cmp.Or(spec.OIDC, new(api.OIDC))
		return spec.OIDC
	}
	add := func(name, usage string, setting func(*api.OIDC) *string) {
		s.addText(name, usage, func(spec *api.ClusterSpec, text string) error {
			*setting(provider(spec)) = text
			return nil
		})
	}
	add("oidc-issuer", "let people sign in with the OIDC provider at this `URL`; \"\" ends that", func(p *api.OIDC) *string { return &p.Issuer })
	add("oidc-client-id", "the `audience` of that provider's tokens", func(p *api.OIDC) *string { return &p.ClientID })
	add("oidc-username-claim", "the `claim` that names a user, if not sub", func(p *api.OIDC) *string { return &p.UsernameClaim })
	add("oidc-groups-claim", "the `claim` that lists a user's groups, if not groups", func(p *api.OIDC) *string { return &p.GroupsClaim })
	s.addText("oidc-ca", "the `file` with the authority of that provider's certificate", func(spec *api.ClusterSpec, path string) (err error) {
		var text []byte
		if path != "" {
			text, err = readText(cmd, path, 16<<10)
		}
		provider(spec).CA = string(text)
		return err
	})
}

func timer(value duration) (*metav1.Duration, error) {
	switch d := time.Duration(value); {
	case d == 0:
		return nil, nil
	case d < time.Second:
		return nil, fmt.Errorf("%s is too short: give at least 1s", d)
	default:
		return &metav1.Duration{Duration: d}, nil
	}
}

func (c *clusters) set() *cobra.Command {
	var deleteAfter duration
	cmd := c.named("set NAME", "Change a cluster's settings")
	cmd.Long = cmd.Short + `.
A change of its feature gates, API groups, admission plugins or published issuer restarts its control plane.`
	settings, flags := addSettings(cmd), addWait(cmd, "it is Ready with them")
	cmd.Flags().Var(&deleteAfter, "delete-after", "delete it this long from now; 0 is never")
	return c.onTarget(cmd, func(t target, _ []string) error {
		if !slices.ContainsFunc(append(settings.names(), "delete-after"), cmd.Flags().Changed) {
			return errors.New("give a setting: `berth cluster set --help` lists them")
		}
		before := t.DeepCopy()
		err := settings.apply(t.Cluster)
		if err == nil && cmd.Flags().Changed("delete-after") {
			if t.Spec.DeleteAfter, err = timer(deleteAfter); t.Spec.DeleteAfter != nil {
				t.Spec.DeleteAfter.Duration += time.Since(t.CreationTimestamp.Time).Round(time.Second)
			}
		}
		if err == nil {
			err = t.daemon.Patch(cmd.Context(), t.Cluster, objects.MergeFrom(before))
		}
		if err != nil {
			return err
		}
		flags.wait = flags.wait && t.IsRunning()
		return t.finish(flags, "changed", api.ReasonServing)
	})
}

// describeSettings names those that differ from the defaults.
func describeSettings(add func(name, value string), cluster *api.Cluster) {
	spec := cluster.Spec
	add("labels", labels.Set(cluster.Labels).String())
	if spec.Nodes.Local > 0 {
		add("local nodes", fmt.Sprint(spec.Nodes.Local))
	}
	if spec.OIDC != nil {
		add("sign-in", spec.OIDC.Issuer)
	}
	add("issuer", cluster.Status.Issuer)
	var features []string
	for _, group := range []map[string]bool{spec.Features.FeatureGates, spec.Features.APIGroups, spec.Features.AdmissionPlugins} {
		for _, name := range slices.Sorted(maps.Keys(group)) {
			features = append(features, fmt.Sprintf("%s=%t", name, group[name]))
		}
	}
	add("features", strings.Join(features, ", "))
	if spec.Limits != (api.ClusterLimits{}) {
		text, _ := yaml.Marshal(spec.Limits) // nothing in it can fail
		add("limits", strings.ReplaceAll(strings.TrimSpace(string(text)), "\n", ", "))
	}
}
