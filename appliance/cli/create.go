package cli

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/manifests"
)

// createFlags describe a new cluster.
type createFlags struct {
	version, from string
	deleteAfter   duration
	nodes         nodeFlags
	manifests     []string
	settings      *settingFlags
}

func (c *clusters) create() *cobra.Command {
	cmd := command("create NAME", "Create a cluster")
	cmd.Long = cmd.Short + `.
A clone has its original's objects, images, volumes, vault and settings, and keys of its own. It has neither the original's
labels nor its --delete-after.`
	wanted := createFlags{settings: addSettings(cmd)}
	flags, output := addWait(cmd, "it is Ready, with its manifests and the nodes of --min-nodes or --local-nodes"), addOutput(cmd)
	wanted.nodes.add(cmd)
	cmd.Flags().StringVar(&wanted.version, "version", "", "the Kubernetes `version`, if not the configured one; 1.37 means its newest patch")
	cmd.Flags().StringVar(&wanted.from, "from", "", "make it a clone of this `cluster`")
	cmd.Flags().StringArrayVar(&wanted.manifests, "manifests", nil, "apply the YAML in this `file` or directory, or - for standard input; can be repeated")
	cmd.Flags().Var(&wanted.deleteAfter, "delete-after", "delete it this long after its creation")
	return c.withBackend(cmd, func(b backend, args []string) error {
		cluster, err := b.create(args[0], wanted)
		if err != nil {
			return err
		} else if *output == "" {
			return cluster.finish(flags, "created", api.ReasonServing)
		}
		// The object is all that standard output gets.
		result := cmd.OutOrStdout()
		cmd.SetOut(cmd.ErrOrStderr())
		if err = cluster.finish(flags, "created", api.ReasonServing); err == nil {
			cluster, err = b.cluster(args[0])
		}
		if cmd.SetOut(result); err != nil {
			return err
		}
		return show(cmd, cluster, *output)
	}, append(wanted.settings.names(), "max-nodes", "from", "manifests")...)
}

func (o operator) create(name string, flags createFlags) (_ backendCluster, err error) {
	t, request := target{Cluster: api.NewCluster(name, o.clusters.owner), cmd: o.cmd}, api.ClusterRequest{From: flags.from}
	if err := api.CheckName(name); err != nil {
		return nil, err
	}
	if flags.from != "" {
		original, err := o.target(flags.from)
		if err != nil {
			return nil, err
		}
		t.Cluster = api.NewCluster(name, original.Spec.Account)
		t.Namespace, t.Spec = original.Namespace, original.Spec
		t.Spec.Running, t.Spec.StartRequests, t.Spec.Version = new(true), 0, ""
	}
	if err := flags.apply(o.cmd, t.Cluster); err != nil {
		return nil, err
	}
	if request.Manifests, err = readManifests(o.cmd, flags.manifests); err != nil {
		return nil, err
	}
	if t.daemon, err = o.clusters.connect(o.cmd); err == nil {
		t.Spec.Version, err = t.resolve(t.Spec.Version)
	}
	// The programs come first, so that a version which does not exist leaves no cluster behind.
	if err == nil && t.Spec.Version != "" {
		err = t.install(t.Spec.Version)
	}
	if request.Cluster = t.Cluster; err == nil {
		t.Cluster, err = t.daemon.CreateCluster(o.cmd.Context(), request)
	}
	if apierrors.IsAlreadyExists(err) {
		err = errExists(name)
	}
	return t, err
}

func (f createFlags) apply(cmd *cobra.Command, cluster *api.Cluster) (err error) {
	if cmd.Flags().Changed("version") {
		if cluster.Spec.Version, err = api.ParseWantedVersion(f.version); err != nil {
			return err
		}
	}
	if cluster.Spec.DeleteAfter, err = timer(f.deleteAfter); err != nil {
		return fmt.Errorf("--delete-after %w", err)
	}
	return cmp.Or(f.nodes.apply(cmd, &cluster.Spec.Nodes), f.settings.apply(cluster))
}

func readManifests(cmd *cobra.Command, paths []string) (string, error) {
	pieces := make([]string, len(paths))
	for i, path := range paths {
		var content []byte
		var err error
		if path != "-" {
			pieces[i], err = manifests.Read(path)
		} else if content, err = readBytes(cmd, path, api.MaxManifests); err == nil {
			pieces[i], err = manifests.Decode(content)
		}
		if err != nil {
			return "", fmt.Errorf("--manifests: %w", err)
		}
	}
	return strings.Join(pieces, manifests.Separator), nil
}
