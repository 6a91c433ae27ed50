// Starts the player of an exported file, which holds its own episodes.
"use strict";

const films = JSON.parse(document.getElementById("films").textContent);
const player = new Player(document.getElementById("player"), (step) => location.replace(`#step=${step}`));
player.open(films, Math.max(0, parseInt(new URLSearchParams(location.hash.slice(1)).get("step")) || 0));
