//go:build linux

package httpapi

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"strconv"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
)

// stallLimit is how long a client may leave a backup unread. Meanwhile it takes disk space and keeps other backups waiting.
const stallLimit = 2 * time.Minute

// Backups writes and restores clusters' backups.
type Backups interface {
	BackUp(ctx context.Context, cluster *api.Cluster, withVolumes bool, to io.Writer) error
	Restore(context.Context, api.RestoreRequest, io.Reader) (*api.Cluster, error)
}

// Orphans keeps the data of clusters whose objects were lost. An unknown instance gives records.ErrNoOrphan.
type Orphans interface {
	List(context.Context) (api.OrphanList, error)
	Purge(ctx context.Context, instance string) error
	Recover(ctx context.Context, instance, name string) (*api.Cluster, error)
}

// BackupRoutes save the appliance's data or a cluster's, and bring a cluster's back from a backup or from an orphan.
type BackupRoutes struct {
	Objects   client.Reader
	Backups   Backups
	Appliance interface {
		BackUp(context.Context, io.Writer) error
		BackedUp() error
	}
	Orphans Orphans
	Log     *slog.Logger
}

func (b BackupRoutes) register(mux *http.ServeMux) {
	mux.Handle("GET "+clusterPath+"/backup", stream(b.getBackup))
	mux.Handle("GET /backup", stream(func(w http.ResponseWriter, r *http.Request) error {
		return b.send(w, r, func(to io.Writer) error { return b.Appliance.BackUp(r.Context(), to) })
	}))
	mux.Handle("POST /backup/stored", action(func(*http.Request) error { return b.Appliance.BackedUp() }))
	mux.Handle("POST /restores", answer(func(r *http.Request) (*api.Cluster, error) {
		query := r.URL.Query()
		if err := api.CheckName(query.Get("name")); err != nil {
			return nil, badRequest("%v", err)
		}
		request := api.RestoreRequest{
			Name: query.Get("name"), Owner: query.Get("owner"), DeleteVolumes: query.Get("deleteVolumes") == "true", KeepKeys: query.Get("keepKeys") == "true",
		}
		if query.Has("localNodes") {
			number, err := strconv.ParseInt(query.Get("localNodes"), 10, 32)
			if err != nil {
				return nil, badRequest("localNodes is a number")
			}
			request.LocalNodes = new(int32(number))
		}
		return b.Backups.Restore(r.Context(), request, r.Body)
	}))
	mux.Handle("GET /orphans", answer(func(r *http.Request) (api.OrphanList, error) { return b.Orphans.List(r.Context()) }))
	mux.Handle("DELETE /orphans/{instance}", action(func(r *http.Request) error {
		return orphanError(r, b.Orphans.Purge(r.Context(), r.PathValue("instance")))
	}))
	mux.Handle("POST /orphans/{instance}/recover", answer(func(r *http.Request) (*api.Cluster, error) {
		name := r.URL.Query().Get("name")
		if err := api.CheckName(name); err != nil && name != "" {
			return nil, badRequest("%v", err)
		}
		cluster, err := b.Orphans.Recover(r.Context(), r.PathValue("instance"), name)
		return cluster, orphanError(r, err)
	}))
}

func orphanError(r *http.Request, err error) error {
	if errors.Is(err, records.ErrNoOrphan) {
		return notFound("there is no orphan %.64q: `berth cluster orphans` lists them", r.PathValue("instance"))
	}
	return err
}

func (b BackupRoutes) getBackup(w http.ResponseWriter, r *http.Request) error {
	cluster, err := clusterOf(r, b.Objects)
	if err != nil {
		return err
	}
	return b.send(w, r, func(to io.Writer) error {
		return b.Backups.BackUp(r.Context(), cluster, r.URL.Query().Get("volumes") != "false", to)
	})
}

func (b BackupRoutes) send(w http.ResponseWriter, r *http.Request, write func(io.Writer) error) error {
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Cache-Control", "no-store")
	body := &download{to: w}
	err := write(body)
	if err != nil && body.begun {
		b.Log.Warn("a backup was interrupted", "path", r.URL.Path, "err", err)
		// This is net/http's way to make a client see that an answer is incomplete.
		panic(http.ErrAbortHandler)
	}
	return err
}

// A download gives each write of an answer a deadline.
type download struct {
	to    http.ResponseWriter
	begun bool
}

func (d *download) Write(data []byte) (int, error) {
	answer := http.NewResponseController(d.to)
	if err := answer.SetWriteDeadline(time.Now().Add(stallLimit)); err != nil {
		return 0, err
	}
	d.begun = true
	n, err := d.to.Write(data)
	// HTTP/2 would also end the answer between two writes, while a volume's zeros are passed over.
	return n, errors.Join(err, answer.SetWriteDeadline(time.Time{}))
}
