package cli

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
)

// A target is one cluster of a daemon, as a command found it.
type target struct {
	*api.Cluster
	cmd    *cobra.Command
	daemon *client.Client
}

func (t target) describe(output format) (any, table, error) {
	t.TypeMeta, t.ManagedFields = typeOf("Cluster"), nil
	rows := describeCluster(t.Cluster)
	if output == "" {
		claims, err := listClaims(t.cmd.Context(), t.daemon, t.Cluster, "")
		if err != nil {
			return nil, nil, err
		}
		describeNodes(&rows, t.Cluster, claims.Items)
		describeVolumes(&rows, t.Status.Volumes)
	}
	return t.Cluster, rows, nil
}

func (t target) install(version string) error {
	if t.daemon.Scoped() {
		return nil // a token has only the versions that are installed
	}
	var bars downloads
	defer bars.finish()
	return t.daemon.InstallKubernetes(t.cmd.Context(), version, func(p api.Progress) { bars.report(p.Step, p.Done, p.Total) })
}

// patch changes the spec. The UID keeps it from hitting a cluster that was made again under the same name.
func (t target) patch(spec string, args ...any) error {
	if t.DeletionTimestamp != nil {
		return fmt.Errorf("cluster %s is being deleted", t.Name)
	}
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q},"spec":%s}`, t.UID, fmt.Sprintf(spec, args...))
	return t.daemon.Patch(t.cmd.Context(), t.Cluster, objects.RawPatch(types.MergePatchType, patch))
}

func (t target) start() error {
	return t.patch(`{"running":true,"startRequests":%d}`, t.Spec.StartRequests+1)
}

func (t target) stop(yes *consent) error {
	withVolumes, err := yes.toRelease(t.cmd, t.daemon, t.owns, claimsOf(t.Cluster)...)
	if err != nil {
		return err
	}
	// The daemon keeps a stopped cluster's nodes that have volumes, so only those are released that the user was asked about.
	for _, claim := range withVolumes {
		if err := deleteObject(t.cmd.Context(), t.daemon, claim); err != nil {
			return err
		}
	}
	return t.patch(`{"running":false}`)
}

func (t target) delete(yes *consent) error {
	_, local, err := localVolumes(t.cmd, t.daemon, t.owns, claimsOf(t.Cluster)...)
	if err == nil {
		err = yes.toDelete(t.cmd, volumesOf(*t.Cluster), local)
	}
	if err != nil {
		return err
	}
	return deleteObject(t.cmd.Context(), t.daemon, t.Cluster)
}

func (t target) scale(nodes nodeFlags) (running bool, err error) {
	if !t.cmd.Flags().Changed("min-nodes") && !t.cmd.Flags().Changed("max-nodes") {
		return false, errors.New("give --min-nodes or --max-nodes")
	}
	before := t.DeepCopy()
	if err = nodes.apply(t.cmd, &t.Spec.Nodes); err == nil {
		err = t.daemon.Patch(t.cmd.Context(), t.Cluster, objects.MergeFrom(before))
	}
	return t.IsRunning(), err
}

func (t target) checkVault() error {
	if !t.Spec.Vault {
		return fmt.Errorf("cluster %s has no vault: create one with --vault, or run `berth cluster set %[1]s --vault`", t.Name)
	}
	return nil
}

func (t target) kubeconfig(request api.KubeconfigRequest) (api.Kubeconfig, error) {
	return t.daemon.Kubeconfig(t.cmd.Context(), t.Cluster, request)
}

func (t target) credentials() (any, table, error) {
	list, err := t.daemon.Credentials(t.cmd.Context(), t.Cluster)
	rows := table{{"SERIAL", "SUBJECT", "CREATED", "EXPIRES", "STATE", "ROLE"}}
	for _, credential := range list.Items {
		expires, state := validity(credential.NotAfter, credential.Revoked)
		rows.add(credential.Serial, credential.Subject, moment(credential.CreatedAt), expires, state, string(cmp.Or(credential.Role, api.RoleAdmin)))
	}
	return list, rows, err
}

func (t target) revoke(serial string) (string, error) {
	if err := checkSegments(t.cmd, serial); err != nil {
		return "", err
	}
	revoked, err := t.daemon.Revoke(t.cmd.Context(), t.Cluster, serial)
	return revoked.Serial, err
}

func (t target) volumes() ([]listedVolume, error) { return volumesOf(*t.Cluster), nil }

func (t target) deleteVolume(name string) error {
	return t.daemon.DeleteVolume(t.cmd.Context(), t.Cluster, name)
}

func (t target) finish(flags *waitFlags, done, wanted string) error {
	if !flags.wait {
		return say(t.cmd, "cluster %s is %s", t.Name, done)
	}
	err := follow(t.cmd, t.daemon, flags, t.Cluster, func(now *api.Cluster) (string, bool, error) {
		if now == nil {
			if done = "deleted"; wanted != api.ReasonDraining {
				return "", false, fmt.Errorf("cluster %s was deleted", t.Name)
			}
			return "", true, nil
		}
		if done = "stopped"; now.IsRunning() {
			done = fmt.Sprintf("%s at %s", now.Phase(), now.Status.URL)
		}
		return progress(now, wanted)
	})
	if err != nil {
		return err
	}
	return say(t.cmd, "cluster %s is %s", t.Name, done)
}

// progress says how far a cluster is from the wanted reason, and fails if it will not get there unaided.
func progress(cluster *api.Cluster, wanted string) (step string, done bool, err error) {
	ready := cluster.Condition(api.ConditionReady)
	step = fmt.Sprintf("%s: %s", cluster.Phase(), cmp.Or(ready.Message, "waiting"))
	failure := fmt.Errorf("cluster %s is %s (%s): %s", cluster.Name, cluster.Phase(), ready.Reason, printable(ready.Message))
	switch {
	case ready.ObservedGeneration < cluster.Generation:
		return "waiting for the daemon to act", false, nil
	case wanted == api.ReasonDraining:
		if cluster.Condition(api.ConditionTeardownBlocked).Status == metav1.ConditionTrue {
			err = failure
		}
		return step, false, err
	case ready.Reason == api.ReasonServing && ready.Reason == wanted && awaitsVault(cluster):
		return vaultProgress(cluster)
	case ready.Reason == api.ReasonServing && ready.Reason == wanted && cluster.Status.Nodes.Ready < cluster.Spec.Nodes.Floor():
		return nodeProgress(cluster)
	case ready.Reason == api.ReasonServing && ready.Reason == wanted && cluster.Condition(api.ConditionManifestsApplied).Status == metav1.ConditionFalse:
		applied := cluster.Condition(api.ConditionManifestsApplied)
		if applied.Reason == api.ReasonManifestRefused {
			err = fmt.Errorf("cluster %s is Ready, but %s", cluster.Name, printable(applied.Message))
		}
		return fmt.Sprintf("%s: %s", cluster.Phase(), applied.Message), false, err
	case ready.Reason == wanted, wanted == api.ReasonServing && ready.Reason == api.ReasonSleeping:
		return step, true, nil
	case cluster.DeletionTimestamp != nil, cluster.IsRunning() != (wanted == api.ReasonServing),
		ready.Reason == api.ReasonInitTimeout, ready.Reason == api.ReasonIdentityVerificationFailed, ready.Reason == api.ReasonOutOfMemory:
		return step, false, failure
	}
	return step, false, nil
}

// vaultProgress says how far the vault of a Ready cluster is.
func vaultProgress(cluster *api.Cluster) (step string, done bool, err error) {
	vault := cluster.Condition(api.ConditionVaultReady)
	if vault.Reason == api.ReasonVaultFailed {
		err = fmt.Errorf("cluster %s is Ready, but %s", cluster.Name, printable(vault.Message))
	}
	return fmt.Sprintf("%s: %s", cluster.Phase(), vault.Message), false, err
}

func awaitsVault(cluster *api.Cluster) bool {
	return cluster.Spec.Vault && cluster.Condition(api.ConditionVaultReady).Status == metav1.ConditionFalse
}

// nodeProgress says how far a serving cluster is from its minimum of nodes. A node is ready only once its DNS answers.
func nodeProgress(cluster *api.Cluster) (step string, done bool, err error) {
	nodes := cluster.Condition(api.ConditionNodesProvisioned)
	if nodes.Reason == api.ReasonNoRequester || nodes.Reason == api.ReasonLocalNodeFailed {
		err = fmt.Errorf("cluster %s is Ready, but %s", cluster.Name, printable(nodes.Message))
	}
	return fmt.Sprintf("%d of %d nodes are ready: %s", cluster.Status.Nodes.Ready, cluster.Spec.Nodes.Floor(), cmp.Or(nodes.Message, "waiting")), false, err
}
