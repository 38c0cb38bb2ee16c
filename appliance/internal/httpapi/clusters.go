//go:build linux

package httpapi

import (
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/util/flushwriter"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/process"
)

const clusterPath = "/namespaces/{namespace}/clusters/{name}"

// Placement knows which appliance of a group runs a cluster.
type Placement interface {
	// CheckRuns refuses a cluster that another appliance runs, and says which.
	CheckRuns(context.Context, *api.Cluster) error
}

// Lifecycle carries out the operator's commands for a cluster's control plane.
type Lifecycle interface {
	Repair(context.Context, types.NamespacedName) error
	Sleep(context.Context, types.NamespacedName) error
}

// Logs knows the paths of a cluster's log files.
type Logs interface {
	LogFile(*api.Cluster, kube.Member) string
	VaultLog(instance string) string
}

// Nodes adds machines to a cluster.
type Nodes interface {
	Issue(context.Context, types.NamespacedName, api.NodeTokenRequest) (api.NodeToken, error)
}

// Images keeps the archives of container images that a cluster's nodes import.
type Images interface {
	List(*api.Cluster) (api.ImageList, error)
	Load(ctx context.Context, cluster *api.Cluster, archive io.Reader, name string) (api.Image, error)
	Unload(cluster *api.Cluster, name string) error
}

// Volumes destroys the volumes that are kept without a PersistentVolume.
type Volumes interface {
	DeleteVolume(ctx context.Context, cluster *api.Cluster, name string) error
}

// ClusterRoutes work only on the appliance that runs the cluster.
type ClusterRoutes struct {
	Objects   client.Reader
	Placement Placement
	Lifecycle Lifecycle
	Logs      Logs
	Nodes     Nodes
	Images    Images
	Volumes   Volumes
}

func (c ClusterRoutes) register(mux *http.ServeMux) {
	mux.Handle("POST "+clusterPath+"/repair", action(func(r *http.Request) error { return c.Lifecycle.Repair(r.Context(), keyOf(r)) }))
	mux.Handle("POST "+clusterPath+"/sleep", action(func(r *http.Request) error { return c.Lifecycle.Sleep(r.Context(), keyOf(r)) }))
	mux.Handle("GET "+clusterPath+"/logs/{member}", stream(c.getLog))
	mux.Handle("GET "+clusterPath+"/logs/vault", stream(c.getVaultLog))
	mux.Handle("GET "+clusterPath+"/logs/openbao", stream(c.getVaultLog))
	mux.Handle("POST "+clusterPath+"/node-tokens", answerAbout(c.localCluster, c.postNodeToken))
	mux.Handle("GET "+clusterPath+"/images", answerAbout(c.localCluster, func(_ *http.Request, cluster *api.Cluster) (api.ImageList, error) {
		return c.Images.List(cluster)
	}))
	mux.Handle("POST "+clusterPath+"/images", answerAbout(c.localCluster, func(r *http.Request, cluster *api.Cluster) (api.Image, error) {
		return c.Images.Load(r.Context(), cluster, r.Body, r.URL.Query().Get("name"))
	}))
	mux.Handle("DELETE "+clusterPath+"/images", answerAbout(c.localCluster, func(r *http.Request, cluster *api.Cluster) (struct{}, error) {
		return struct{}{}, c.Images.Unload(cluster, r.URL.Query().Get("name"))
	}))
	mux.Handle("DELETE "+clusterPath+"/volumes", answerAbout(c.localCluster, func(r *http.Request, cluster *api.Cluster) (struct{}, error) {
		return struct{}{}, c.Volumes.DeleteVolume(r.Context(), cluster, r.URL.Query().Get("name"))
	}))
}

// clusterOf reads the cluster that a request's path names.
func clusterOf(r *http.Request, objects client.Reader) (*api.Cluster, error) {
	cluster := new(api.Cluster)
	return cluster, objects.Get(r.Context(), keyOf(r), cluster)
}

// localCluster is like clusterOf, but refuses a cluster that another appliance of the group runs.
func (c ClusterRoutes) localCluster(r *http.Request) (*api.Cluster, error) {
	cluster, err := clusterOf(r, c.Objects)
	if err != nil {
		return nil, err
	}
	return cluster, c.Placement.CheckRuns(r.Context(), cluster)
}

func (c ClusterRoutes) postNodeToken(r *http.Request, _ *api.Cluster) (api.NodeToken, error) {
	var request api.NodeTokenRequest
	if err := readBody(r, &request, `{"name": "desk", "ttlSeconds": 3600}`); err != nil {
		return api.NodeToken{}, err
	}
	return c.Nodes.Issue(r.Context(), keyOf(r), request)
}

func (c ClusterRoutes) getLog(w http.ResponseWriter, r *http.Request) error {
	cluster, err := c.localCluster(r)
	if err != nil {
		return err
	}
	logs, asked := append(kube.Members(), kube.Audit), kube.Member(strings.ToLower(r.PathValue("member")))
	found := slices.IndexFunc(logs, func(member kube.Member) bool { return member == asked || member == "kube-"+asked })
	if found < 0 {
		return notFound("there is no log %.64q: choose one of %v", asked, append(logs, "vault"))
	}
	if err = serveLog(w, r, c.Logs.LogFile(cluster, logs[found])); errors.Is(err, fs.ErrNotExist) {
		return notFound("%s of cluster %s has written nothing yet: `berth cluster get %[2]s` says why", logs[found], cluster.Name)
	}
	return err
}

func (c ClusterRoutes) getVaultLog(w http.ResponseWriter, r *http.Request) error {
	cluster, err := c.localCluster(r)
	if err != nil {
		return err
	}
	switch err := serveLog(w, r, c.Logs.VaultLog(cluster.Status.Instance)); {
	case !errors.Is(err, fs.ErrNotExist):
		return err
	case cluster.Spec.Vault:
		return notFound("the vault of cluster %s has written nothing yet: `berth cluster get %[1]s` says why", cluster.Name)
	default:
		return notFound("cluster %s has no vault: spec.vault gives it one", cluster.Name)
	}
}

func serveLog(w http.ResponseWriter, r *http.Request, path string) error {
	tail, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("tail"), "-1"))
	if err != nil {
		return badRequest("tail is a number of lines")
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	return process.CopyLog(r.Context(), flushwriter.Wrap(w), path, tail, r.URL.Query().Get("follow") == "true")
}
