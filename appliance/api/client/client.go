// Package client talks to a Berth daemon's control API: its objects and its other routes. It builds everywhere.
package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	objects "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
)

// maxKubeconfig has room for a thousand clusters.
const maxKubeconfig = 8 << 20

// Client is a connection to one daemon. An error from the daemon is a Kubernetes status error.
type Client struct {
	// WithWatch reads and writes objects.
	objects.WithWatch

	http *http.Client
	base string
}

// New returns a client for the daemon that a kubeconfig file names. It dials nothing.
func New(kubeconfig string) (*Client, error) {
	// The library would read a disk or a device to its end.
	if found, err := os.Stat(kubeconfig); err == nil && (found.Size() > maxKubeconfig || found.Mode()&os.ModeDevice != 0) {
		return nil, fmt.Errorf("%s is no kubeconfig: name a file of at most %d MiB", kubeconfig, maxKubeconfig>>20)
	}
	cfg, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	c, err := connect(cfg)
	if err != nil {
		return nil, fmt.Errorf("use %s: %w", kubeconfig, err)
	}
	return c, nil
}

// NewScoped returns a client with the token that has an id. It sees only that token's clusters.
func NewScoped(origin, ca, id, bearer string) (*Client, error) {
	// The control API always has this name, whichever leads to it.
	c, err := connect(&rest.Config{Host: origin, BearerToken: bearer, TLSClientConfig: rest.TLSClientConfig{CAData: []byte(ca), ServerName: "localhost"}})
	if err == nil {
		c.WithWatch = scoped{c.WithWatch, id}
	}
	return c, err
}

type scoped struct {
	objects.WithWatch
	token string
}

func (s scoped) List(ctx context.Context, list objects.ObjectList, options ...objects.ListOption) error {
	if _, clusters := list.(*api.ClusterList); clusters {
		options = append(options, objects.MatchingLabels{api.TokenLabel: s.token})
	}
	return s.WithWatch.List(ctx, list, options...)
}

// Scoped reports whether the client has a token, and not the admin's certificate.
func (c *Client) Scoped() bool {
	_, is := c.WithWatch.(scoped)
	return is
}

func connect(cfg *rest.Config) (*Client, error) {
	cfg.QPS = -1
	httpClient, err := rest.HTTPClientFor(cfg)
	if err != nil {
		return nil, err
	}
	// The kinds are known, which saves each command the round trips of discovery.
	mapper := meta.NewDefaultRESTMapper(nil)
	for _, kind := range []string{"Cluster", "MarketBidder", "MarketRequester", "ComputeContract", "MarketNetwork", "NodeClaim", "ClusterLink", "Gateway", "SshGateway"} {
		mapper.Add(schema.GroupVersionKind{Group: api.Group, Version: api.Version, Kind: kind}, meta.RESTScopeNamespace)
	}
	// With no logger of its own, a client that is made after 30 seconds prints a stack trace.
	quiet := logr.FromSlogHandler(slog.DiscardHandler)
	typed, err := objects.NewWithWatch(cfg, objects.Options{HTTPClient: httpClient, Scheme: api.NewScheme(), Mapper: mapper, Log: quiet})
	if err != nil {
		return nil, err
	}
	return &Client{WithWatch: typed, http: httpClient, base: strings.TrimSuffix(cfg.Host, "/") + api.RoutePrefix}, nil
}

// Daemon returns the daemon's status.
func (c *Client) Daemon(ctx context.Context) (api.Status, error) {
	return call[api.Status](ctx, c, http.MethodGet, "/status", nil)
}

// ApplyConfig hands the daemon a configuration file's contents.
func (c *Client) ApplyConfig(ctx context.Context, file []byte) (api.ConfigResult, error) {
	return call[api.ConfigResult](ctx, c, http.MethodPut, "/config", bytes.NewReader(file))
}

// AdminKubeconfig returns a kubeconfig for the control API itself, which reaches the daemon at host.
func (c *Client) AdminKubeconfig(ctx context.Context, host string) (api.Kubeconfig, error) {
	return call[api.Kubeconfig](ctx, c, http.MethodPost, "/kubeconfig?"+url.Values{"host": {host}}.Encode(), nil)
}

// Link describes the daemon's link, which it opens if need be.
func (c *Client) Link(ctx context.Context) (api.Link, error) {
	return call[api.Link](ctx, c, http.MethodPost, "/link", nil)
}

// KubernetesVersions lists those that a cluster can be given.
func (c *Client) KubernetesVersions(ctx context.Context) (api.KubernetesVersionList, error) {
	return call[api.KubernetesVersionList](ctx, c, http.MethodGet, "/kubernetes", nil)
}

// InstallKubernetes has the daemon find or fetch a Kubernetes version, and reports the progress of a fetch.
func (c *Client) InstallKubernetes(ctx context.Context, version string, report func(api.Progress)) error {
	body, err := c.open(ctx, http.MethodPut, "/kubernetes/"+url.PathEscape(version), nil)
	if err != nil {
		return err
	}
	defer body.Close()
	for lines := json.NewDecoder(body); ; {
		var progress api.Progress
		switch err := lines.Decode(&progress); {
		case err != nil:
			return fmt.Errorf("follow the download: %w", err)
		case progress.Error != "":
			return errors.New(progress.Error)
		case progress.Finished:
			return nil
		}
		report(progress)
	}
}

// CreateCluster makes a cluster, and returns it as it was stored.
func (c *Client) CreateCluster(ctx context.Context, request api.ClusterRequest) (*api.Cluster, error) {
	return send[*api.Cluster](ctx, c, http.MethodPost, "/clusters", request)
}

// Kubeconfig issues a new credential for a cluster.
func (c *Client) Kubeconfig(ctx context.Context, cluster *api.Cluster, request api.KubeconfigRequest) (api.Kubeconfig, error) {
	return send[api.Kubeconfig](ctx, c, http.MethodPost, clusterPath(cluster)+"/credentials", request)
}

// Credentials lists a cluster's credentials, revoked ones too.
func (c *Client) Credentials(ctx context.Context, cluster *api.Cluster) (api.CredentialList, error) {
	return call[api.CredentialList](ctx, c, http.MethodGet, clusterPath(cluster)+"/credentials", nil)
}

// Revoke ends a credential and the requests that are open under it.
func (c *Client) Revoke(ctx context.Context, cluster *api.Cluster, serial string) (api.Credential, error) {
	return call[api.Credential](ctx, c, http.MethodDelete, clusterPath(cluster)+"/credentials/"+url.PathEscape(serial), nil)
}

// Repair restores a cluster's identity files from the vault and lets it start again.
func (c *Client) Repair(ctx context.Context, cluster *api.Cluster) error {
	return c.do(ctx, http.MethodPost, clusterPath(cluster)+"/repair")
}

// Sleep asks a cluster to sleep now. It fails if the cluster has work to do.
func (c *Client) Sleep(ctx context.Context, cluster *api.Cluster) error {
	return c.do(ctx, http.MethodPost, clusterPath(cluster)+"/sleep")
}

// RevokeIdentity shuts an account out of all its clusters, for good.
func (c *Client) RevokeIdentity(ctx context.Context, did string) error {
	return c.do(ctx, http.MethodPut, "/denies/"+url.PathEscape(did))
}

// Logs opens the log of one of a cluster's components. It starts at the last tail lines, or at the beginning if tail is negative.
func (c *Client) Logs(ctx context.Context, cluster *api.Cluster, member string, tail int, follow bool) (io.ReadCloser, error) {
	path := fmt.Sprintf("%s/logs/%s?tail=%d&follow=%t", clusterPath(cluster), url.PathEscape(member), tail, follow)
	return c.open(ctx, http.MethodGet, path, nil)
}

func clusterPath(cluster *api.Cluster) string {
	return "/namespaces/" + url.PathEscape(cluster.Namespace) + "/clusters/" + url.PathEscape(cluster.Name)
}

// do calls a route that has neither input nor result.
func (c *Client) do(ctx context.Context, method, path string) error {
	_, err := call[struct{}](ctx, c, method, path, nil)
	return err
}

func send[T any](ctx context.Context, c *Client, method, path string, request any) (answer T, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return answer, err
	}
	return call[T](ctx, c, method, path, bytes.NewReader(body))
}

func call[T any](ctx context.Context, c *Client, method, path string, request io.Reader) (T, error) {
	var answer T
	body, err := c.open(ctx, method, path, request)
	if err != nil {
		return answer, err
	}
	defer body.Close()
	if err := json.NewDecoder(body).Decode(&answer); err != nil {
		return answer, fmt.Errorf("read the daemon's answer: %w", err)
	}
	return answer, nil
}

func (c *Client) open(ctx context.Context, method, path string, body io.Reader) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, c.base+path, body)
	if err != nil {
		return nil, err
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	var status metav1.Status
	if json.NewDecoder(response.Body).Decode(&status) != nil || status.Message == "" {
		return nil, fmt.Errorf("%s answered %s: is this a Berth daemon?", request.URL.Host, response.Status)
	}
	return nil, &apierrors.StatusError{ErrStatus: status}
}
