//go:build linux

package cluster

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
)

// checkVolumes refuses a restore in place that would destroy a volume on a rented node.
func (s *restore) checkVolumes(ctx context.Context, file io.Reader) error {
	missing, err := s.r.Nodes.Claims.VolumesMissing(ctx, s.key(), func() (map[string]bool, error) { return volumesIn(file) })
	if err != nil || missing.Count == 0 {
		return err
	}
	return &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusConflict, Reason: api.ReasonVolumesAtRisk,
		Message: fmt.Sprintf("the backup does not know these volumes, which would be destroyed: %s; copy their data off first, or set deleteVolumes=true", missing),
		Details: &metav1.StatusDetails{Causes: []metav1.StatusCause{{Type: api.ReasonVolumesAtRisk, Message: missing.String()}}},
	}}
}

// volumesIn returns the names of a backup's PersistentVolumes.
func volumesIn(from io.Reader) (map[string]bool, error) {
	file, err := backup.NewReader(from)
	if err != nil {
		return nil, err
	}
	names := map[string]bool{}
	for {
		o, err := file.Object()
		if o == nil || err != nil {
			return names, err
		}
		if name, ok := strings.CutPrefix(o.Key, "/registry/persistentvolumes/"); ok {
			names[name] = true
		}
	}
}
